"""Run untrusted code in microVMs, through a queue.

with Client() as fleet:
    print(fleet.run(["python3", "-c", "print(6 * 7)"]).stdout)
"""

import ast as _ast
import importlib as _importlib
import pkgutil as _pkgutil

from . import errors  # noqa: F401

__version__ = "0.2.0.dev0"

# `__init__.pyi` lists the public names. Each loads on first use, so that the command line starts sooner.
_MODULE_OF = {
    public.name: line.module
    for line in _ast.parse(_pkgutil.get_data(__name__, "__init__.pyi")).body
    if isinstance(line, _ast.ImportFrom)
    for public in line.names
}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _importlib.import_module(f".{_MODULE_OF[name]}", __name__)
    return globals().setdefault(name, getattr(module, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

"""The public registries' addresses, read from the tools that have them built in.

Many hosts have no Node, but the `code` template has. That image is the fleet's own work. A worker that reads
it from the store gets `excerpts` of it with the published build.
"""

import importlib.util
import re
import shutil
import sysconfig
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sandfleet.errors import SandfleetError
from sandfleet_store.runtime.settings import Settings
from sandfleet_templates import system
from sandfleet_templates.stock import STOCK, cached_stock

from .host_programs import ask, read

COREPACK_SOURCE = "dist/lib/corepack.cjs"
_PIP_SOURCE = "_internal/models/index.py"
_ORIGIN = r"(https://[a-z0-9.-]+)"
_PIP = rf'\bPyPI = \w+\(\s*"{_ORIGIN}/",\s*file_storage_domain="([\w.-]+)"'
_COREPACK = [
    _ORIGIN + path for path in (r"/npm/-/npm-\{\}", r"/yarn/-/yarn-\{\}", r"/\{\}/packages/yarnpkg-cli/")
]
_NPM = f"registry: '{_ORIGIN}"
_IN_STOCK = {
    "pip": (f"/usr/lib/python3/dist-packages/pip/{_PIP_SOURCE}", [_PIP]),
    "corepack": (f"/usr/share/nodejs/corepack/{COREPACK_SOURCE}", _COREPACK),
    "npm": ("/usr/share/nodejs/npm/node_modules/npm-registry-fetch/lib/default-opts.js", [_NPM]),
}

_published: dict[str, str] = {}


class PipDefaults(NamedTuple):
    site: str
    files: str


class CorepackDefaults(NamedTuple):
    npm: str
    yarn: str
    yarn_releases: str


def pip(settings: Settings) -> PipDefaults | None:
    for text in _pip_sources(settings):
        if match := re.search(_PIP, text):
            return PipDefaults(f"{match[1]}/", f"https://{match[2]}/")
    return None


def corepack(settings: Settings) -> CorepackDefaults | None:
    program = shutil.which("corepack")
    if program and (found := read_corepack(read(Path(program).resolve().parent.parent / COREPACK_SOURCE))):
        return found
    return read_corepack(_in_stock(settings, "corepack"))


def read_corepack(text: str) -> CorepackDefaults | None:
    found = [f"{match[1]}/" for pattern in _COREPACK if (match := re.search(pattern, text))]
    return CorepackDefaults(*found) if len(found) == len(_COREPACK) else None


def npm(settings: Settings) -> str | None:
    if found := corepack(settings):
        return found.npm
    return f"{match[1]}/" if (match := re.search(_NPM, _in_stock(settings, "npm"))) else None


def pip_wheels() -> list[Path]:
    """Those from which `ensurepip` would install it."""
    folders = (
        sysconfig.get_config_var("WHEEL_PKG_DIR"),
        f"{sysconfig.get_path('stdlib')}/ensurepip/_bundled",
    )
    return [wheel for folder in folders if folder for wheel in Path(folder).glob("pip-*.whl")]


def _pip_sources(settings: Settings) -> Iterator[str]:
    if (ours := importlib.util.find_spec("pip")) and ours.origin:
        yield read(Path(ours.origin).parent / _PIP_SOURCE)
    for wheel in pip_wheels():
        with suppress(OSError, KeyError, zipfile.BadZipFile), zipfile.ZipFile(wheel) as files:
            yield files.read(f"pip/{_PIP_SOURCE}").decode()
    if match := re.search(r" from (.+) \(python", ask("pip3", "--version") or ""):
        yield read(Path(match[1], _PIP_SOURCE))
    yield _in_stock(settings, "pip")


def excerpts(image: Path) -> dict[str, str]:
    """By tool, the pieces of its source in a stock image that name its registries. Blocks."""
    return {tool: text for tool in _IN_STOCK if (text := _excerpt(image, tool))}


def add_published(found: Mapping[str, str]) -> None:
    """The `excerpts` of one of the fleet's images, for when this host has none."""
    _published.update(found)


def _excerpt(image: Path, tool: str) -> str:
    path, patterns = _IN_STOCK[tool]
    text = ask(system.program("debugfs"), "-R", f"cat {path}", image) or ""
    return "\n".join(match[0] for pattern in patterns if (match := re.search(pattern, text)))


def _in_stock(settings: Settings, tool: str) -> str:
    with suppress(SandfleetError):
        for version in range(STOCK["code"], 0, -1):
            image = cached_stock("code", settings.cache, version=version)
            if image and (text := _excerpt(image.path, tool)):
                return text
    return _published.get(tool, "")

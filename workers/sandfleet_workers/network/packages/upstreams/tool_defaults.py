"""The public registries' addresses, read from the tools that have them built in.

Many hosts have no Node, but the `code` template has. That image is the worker's own work.
"""

import importlib.util
import re
import shutil
import sysconfig
import zipfile
from collections.abc import Iterator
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


class PipDefaults(NamedTuple):
    site: str
    files: str


class CorepackDefaults(NamedTuple):
    npm: str
    yarn: str
    yarn_releases: str


def pip(settings: Settings) -> PipDefaults | None:
    for text in _pip_sources(settings):
        if match := re.search(rf'\bPyPI = \w+\(\s*"{_ORIGIN}/",\s*file_storage_domain="([\w.-]+)"', text):
            return PipDefaults(f"{match[1]}/", f"https://{match[2]}/")
    return None


def corepack(settings: Settings) -> CorepackDefaults | None:
    program = shutil.which("corepack")
    if program and (found := read_corepack(read(Path(program).resolve().parent.parent / COREPACK_SOURCE))):
        return found
    return read_corepack(_in_stock(settings, f"/usr/share/nodejs/corepack/{COREPACK_SOURCE}"))


def read_corepack(text: str) -> CorepackDefaults | None:
    paths = (r"/npm/-/npm-\{\}", r"/yarn/-/yarn-\{\}", r"/\{\}/packages/yarnpkg-cli/")
    found = [f"{match[1]}/" for path in paths if (match := re.search(_ORIGIN + path, text))]
    return CorepackDefaults(*found) if len(found) == len(paths) else None


def npm(settings: Settings) -> str | None:
    if found := corepack(settings):
        return found.npm
    source = _in_stock(settings, "/usr/share/nodejs/npm/node_modules/npm-registry-fetch/lib/default-opts.js")
    return f"{match[1]}/" if (match := re.search(f"registry: '{_ORIGIN}", source)) else None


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
    yield _in_stock(settings, f"/usr/lib/python3/dist-packages/pip/{_PIP_SOURCE}")


def _in_stock(settings: Settings, path: str) -> str:
    with suppress(SandfleetError):
        for version in range(STOCK["code"], 0, -1):
            image = cached_stock("code", settings.cache, version=version)
            if image and (text := ask(system.program("debugfs"), "-R", f"cat {path}", image.path)):
                return text
    return ""

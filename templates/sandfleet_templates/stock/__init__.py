"""The templates that come with Sandfleet. Cheap to import: the builders load only for a build."""

import difflib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from sandfleet.errors import InvalidRequest
from sandfleet_templates import interpreter
from sandfleet_templates.cache import CacheEntry, CacheSlot, fingerprint, stamp
from sandfleet_templates.models import PATH, Image, LazyDrive, Progress, Startup
from sandfleet_templates.progress import silent
from sandfleet_templates.stock import docker, priming

STOCK: Mapping[str, int] = {
    "base": 1,
    "code": 2,
    "data": 1,
    "desktop": 1,
    "docker": 1,
    "e2b": 1,
    "e2b-code": 1,
}
"""The current version of each. Every earlier one still runs, so a changed recipe is a new version."""

STARTUPS: Mapping[str, Startup] = {
    "data": Startup(start=interpreter.start_spare(), prime=interpreter.prime_spare(), ready_timeout=900),
    "desktop": Startup(
        start=("start-desktop",), ready=("test", "-e", "/tmp/.desktop-ready"), ready_timeout=900
    ),
    "docker": Startup(start=(docker.START,), ready_timeout=900),
    "e2b-code": Startup(
        start=interpreter.as_root(interpreter.start_spare()),
        prime=interpreter.as_root(interpreter.prime_spare()),
        ready_timeout=900,
    ),
}
"""Of those that have services, and whose memory is therefore each tenant's own."""

E2B_EXTENSION = "sandfleet_e2b_results"
"""The module that `e2b_results.py` is in `e2b-code`."""

_ENV = {"PATH": PATH, "LANG": "C.UTF-8"}
# NumPy's AVX2 code for `argsort` crashes when QEMU 7.2 emulates it.
_DATA_ENV = {**interpreter.SPARE_ENV, "NPY_DISABLE_CPU_FEATURES": "AVX2"}
_OWN_ENV = {
    "data": _DATA_ENV,
    "desktop": {"DISPLAY": ":0"},
    "docker": {docker.MARKER: "1"},
    "e2b-code": {**_DATA_ENV, interpreter.EXTENSIONS: E2B_EXTENSION},
}
_OF_PLAIN_USER = frozenset({"e2b", "e2b-code"})
_FILE = "image.ext4"
_LAYOUT = 3  # raise it when cached images must be written again


def resolve(ref: str) -> tuple[str, int]:
    """The name and version that `NAME` or `NAME@VERSION` stands for."""
    name, at, version = ref.partition("@")
    if name not in STOCK:
        nearest = difflib.get_close_matches(name.lower(), STOCK, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise InvalidRequest(f"There is no template {name!r}.{hint} The templates are: {', '.join(STOCK)}.")
    if not at:
        return name, STOCK[name]
    if version not in map(str, versions(name)):
        known = " or ".join(f"{name}@{each}" for each in versions(name))
        raise InvalidRequest(f"The template {name!r} has no version {version!r}. Use {name} or {known}.")
    return name, int(version)


def pinned(ref: str) -> str:
    """`NAME@VERSION`, for that or for `NAME`."""
    return "{}@{}".format(*resolve(ref))


def versions(name: str) -> list[int]:
    """Newest first."""
    return list(range(STOCK[name], 0, -1))


def cached_stock(name: str, cache: Path, *, version: int | None = None) -> Image | None:
    """The image of a stock template, if it has been built."""
    name, version = _pin(name, version)
    entry = _slot(cache, name, version).find()
    return _image(name, version, entry) if entry else None


def ensure_stock(
    name: str,
    cache: Path,
    *,
    version: int | None = None,
    mirror: str | None = None,
    index: str | None = None,
    progress: Progress = silent,
) -> Image:
    """The image of a stock template, built first if need be. It stays for as long as this process lives.

    `mirror` is Debian's, and `index` is where pip should look.
    """
    name, version = _pin(name, version)
    entry = _slot(cache, name, version).ensure(partial(_build, name, version, cache, mirror, index), progress)
    return _image(name, version, entry)


def image_of(ref: str, digest: str, source: Path | LazyDrive) -> Image:
    """Of a build that may have been made elsewhere."""
    name, version = resolve(ref)
    env = _ENV | _OWN_ENV.get(name, {})
    startup = Startup(prime=priming.CODE) if name in ("code", "e2b") else STARTUPS.get(name, Startup())
    image = Image(name, version, digest, source, env=env, startup=startup)
    return replace(image, user="user", cwd="/home/user") if name in _OF_PLAIN_USER else image


def _pin(name: str, version: int | None) -> tuple[str, int]:
    return resolve(name if version is None else f"{name}@{version}")


def _slot(cache: Path, name: str, version: int) -> CacheSlot:
    key, title = fingerprint(name, version, _FILE, _LAYOUT), f"the template {name}@{version}"
    return CacheSlot(cache / "stock" / name, key, title, keep=len(versions(name)))


def _image(name: str, version: int, entry: CacheEntry) -> Image:
    return image_of(f"{name}@{version}", entry.facts["digest"], entry.file(_FILE))


def _build(
    name: str,
    version: int,
    cache: Path,
    mirror: str | None,
    index: str | None,
    out: Path,
    work: Path,
    progress: Progress,
) -> dict[str, str]:
    from sandfleet_templates import ext4
    from sandfleet_templates.stock import layers, recipes

    if layer := layers.LAYERS.get((name, version)):
        base = ensure_stock(
            layer.base, cache, version=layer.version, mirror=mirror, index=index, progress=progress
        )
        progress("Writing the image")
        layers.write(layer, base.path, out / _FILE)
        return stamp(out / _FILE)
    tree = recipes.RECIPES[name, version](work, recipes.Sources(cache, mirror, index), progress)
    progress("Writing the image")
    ext4.write_template_image(tree, out / _FILE)
    return stamp(out / _FILE)

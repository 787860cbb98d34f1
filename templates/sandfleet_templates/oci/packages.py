"""What is installed in an image, read from its package databases. Nothing in the image runs."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Literal

from sandfleet.models.oci.config import ImageRecord
from sandfleet_templates.rootfs.nodes import Names, Node, split, walk

_DATABASE_LIMIT = 32 << 20
_HEAD = 8192
_MAX_PACKAGES = 20_000


class InstalledPackage(ImageRecord):
    kind: Literal["dpkg", "apk", "python"]
    name: str
    version: str


def list_packages(names: Names, read: Callable[[Node | None, int], bytes]) -> tuple[InstalledPackage, ...]:
    """Takes an `ImageBuilder`'s `names` and `read`."""
    found = set(itertools.islice(_packages(names, read), _MAX_PACKAGES))
    return tuple(sorted(found, key=lambda package: (package.kind, package.name.lower(), package.version)))


def _packages(names: Names, read: Callable[[Node | None, int], bytes]) -> Iterator[InstalledPackage]:
    statuses = [(names.find(split("var/lib/dpkg/status")), _DATABASE_LIMIT)]
    if (distroless := names.find(split("var/lib/dpkg/status.d"))) and distroless.children:
        statuses += [(node, _HEAD) for node in distroless.children.values()]
    for node, limit in statuses:
        for record in _records(read(node, limit)):
            if (_field(record, b"Status") or "installed").split()[-1] == "installed":
                yield from _package("dpkg", record, b"Package", b"Version")
    for path in ("lib/apk/db/installed", "usr/lib/apk/db/installed"):
        for record in _records(read(names.find(split(path)), _DATABASE_LIMIT)):
            yield from _package("apk", record, b"P", b"V")
    for parts, node in walk(names.root):
        if parts[-1].endswith((b".dist-info", b".egg-info")):
            inside = node.children or {}
            metadata = inside.get(b"METADATA") or inside.get(b"PKG-INFO") or node
            yield from _package("python", read(metadata, _HEAD), b"Name", b"Version")


def _records(database: bytes) -> Iterator[bytes]:
    start = 0
    for _ in range(_MAX_PACKAGES):
        if (end := database.find(b"\n\n", start)) < 0:
            break
        yield database[start:end]
        start = end + 2
    yield database[start:]


def _field(record: bytes, key: bytes) -> str:
    match = re.search(rb"(?m)^" + key + rb": ?([!-~][ -~]{0,127})", record)
    return match[1].decode().strip() if match else ""


def _package(
    kind: Literal["dpkg", "apk", "python"], record: bytes, name: bytes, version: bytes
) -> Iterator[InstalledPackage]:
    if (found := _field(record, name)) and (number := _field(record, version)):
        yield InstalledPackage(kind=kind, name=found, version=number)

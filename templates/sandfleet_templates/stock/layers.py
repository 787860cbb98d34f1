"""Stock templates that are another with a few changes. They take seconds to build, and share its blocks."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from sandfleet_templates.rootfs import ImageBuilder, ImageLimits
from sandfleet_templates.rootfs.budget import Budget
from sandfleet_templates.rootfs.nodes import Node, split, walk
from sandfleet_templates.rootfs.reader import Ext4Reader

_USER = 1000  # and its group


class StockLayer(NamedTuple):
    base: str
    version: int
    change: Callable[[ImageBuilder], None]


def write(layer: StockLayer, base: Path, image: Path) -> None:
    with base.open("rb") as file, ImageBuilder(image, now=base.stat().st_mtime_ns) as builder:
        builder.start_from(Ext4Reader(file, Budget(ImageLimits(), None)))
        layer.change(builder)
        builder.finish()


def _folder(image: ImageBuilder, path: str) -> Node:
    found = image.names.find(split(path))
    assert found is not None, path
    return found


def e2b_1(image: ImageBuilder) -> None:
    """`user` owns /usr/local, so that pip and `npm install -g` put programs on the path without sudo."""
    local = _folder(image, "usr/local")
    for node in (local, *(node for _, node in walk(local))):
        if node.children is not None:
            node.uid = node.gid = _USER
    _folder(image, "home/user").mode |= 0o755


LAYERS: Mapping[tuple[str, int], StockLayer] = {("e2b", 1): StockLayer("code", 2, e2b_1)}

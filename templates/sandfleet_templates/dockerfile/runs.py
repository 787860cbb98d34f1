"""A RUN as its caller gets it: the image to boot, the content of its mounts, and what it leaves behind."""

import stat
import zlib
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from sandfleet.models.dockerfile.actions import RunAction
from sandfleet.models.dockerfile.mounts import BindMount, CacheMount
from sandfleet.models.dockerfile.syntax import Instruction
from sandfleet_templates.agent.messages import MOUNTED_ITEM
from sandfleet_templates.dockerfile.files import BuildFolder, StageFiles, chain_key
from sandfleet_templates.dockerfile.selection import SourceSelection
from sandfleet_templates.rootfs import ImageBuilder
from sandfleet_templates.rootfs.nodes import Node, Parts, split, walk
from sandfleet_templates.rootfs.reader import Ext4Reader
from sandfleet_templates.rootfs.trees import copy_tree

_LENGTH = 8  # bytes, of the number that starts a layer


class RunLayer(NamedTuple):
    """A file with `RunStep.layer_start`, and then a tar of what the step changed."""

    path: Path
    sha256: str


@dataclass(frozen=True)
class FolderMount:
    """A mount that has content."""

    mount: BindMount | CacheMount
    content: SourceSelection | None  # for a cache, what it starts with
    identity: str

    @property
    def cache_key(self) -> str | None:
        """Equal for the mounts that show the same cache."""
        if not isinstance(mount := self.mount, CacheMount):
            return None
        return chain_key("cache mount", mount.id, mount.mode, mount.uid, mount.gid, self.identity)

    def write(self, builder: ImageBuilder, place: Parts) -> None:
        mount, place = self.mount, [*place, *split(MOUNTED_ITEM)]
        if self.content:
            copy_tree(builder, place, self.content.tree, self.content.top)
        else:
            assert isinstance(mount, CacheMount)
            folder = Node(stat.S_IFDIR | mount.mode, mount.uid, mount.gid, builder.names.now, children={})
            builder.put(place, folder)


@dataclass(frozen=True)
class RunStep:
    """A step for a VM. The caller sends back a `RunLayer`."""

    step: Instruction
    action: RunAction
    key: str  # equal for steps that may share their changes
    folders: Sequence[FolderMount]
    _files: StageFiles
    _work: BuildFolder

    def image(self) -> Path:
        return self._files.image()

    def layer_start(self) -> bytes:
        """The times of the files that the step finds, if any were copied since the last RUN.

        They are in no key. A build that reuses the layer sets them again, or else tools such as make would
        find the layer's files older than their sources.
        """
        times = b""
        if self._files.has_copied:
            with self.image().open("rb") as file:
                root = Ext4Reader(file, self._work.budget()).names.root
            times = zlib.compress(
                array("q", (min(node.mtime, 2**63 - 1) for _, node in walk(root))).tobytes()
            )
        return len(times).to_bytes(_LENGTH, "little") + times

    def drive(self, caches: Mapping[str, Path]) -> Path:
        """A file system with the content of each of `folders` under its number.

        `caches` are the files from `updated_cache`, by their keys.
        """
        with self._work.builder(path := self._work.new_file()) as builder:
            for number, folder in enumerate(self.folders):
                self._write(builder, split(str(number)), folder, caches)
            builder.finish()
        return path

    def updated_cache(self, folder: FolderMount, caches: Mapping[str, Path], changes: Path) -> Path:
        """`changes` is a tar of what the step did to that cache."""
        with self._work.builder(path := self._work.new_file()) as builder, changes.open("rb") as file:
            self._write(builder, [], folder, caches)
            builder.add_tar(file, whiteouts=True, what="What it put in its cache")
            builder.finish()
        return path

    def _write(
        self, builder: ImageBuilder, place: Parts, folder: FolderMount, caches: Mapping[str, Path]
    ) -> None:
        if saved := caches.get(folder.cache_key or ""):
            with saved.open("rb") as file:
                reader = Ext4Reader(file, self._work.budget())
                copy_tree(builder, place, reader, reader.names.root)
        else:
            folder.write(builder, place)


def lay_over(layer: RunLayer, builder: ImageBuilder) -> None:
    with layer.path.open("rb") as file:
        _restore_times(file, builder.names.root)
        builder.add_tar(file, whiteouts=True, what="What it changed")


def _restore_times(layer: IO[bytes], root: Node) -> None:
    if packed := layer.read(int.from_bytes(layer.read(_LENGTH), "little")):
        for (_, node), time in zip(walk(root), array("q", zlib.decompress(packed)), strict=True):
            node.mtime = time

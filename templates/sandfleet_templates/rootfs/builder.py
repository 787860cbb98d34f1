"""One image, from its first archive to the finished file."""

import os
import stat
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Self

from sandfleet_templates.rootfs.blocks import BlockFile
from sandfleet_templates.rootfs.budget import Budget, ImageLimits
from sandfleet_templates.rootfs.incremental import pruning
from sandfleet_templates.rootfs.nodes import Names, Node, Parts, split, walk
from sandfleet_templates.rootfs.reader import Ext4Reader
from sandfleet_templates.rootfs.tar import CHUNK, Readable, chunks, members
from sandfleet_templates.rootfs.unpack import unpack
from sandfleet_templates.rootfs.writer import Ext4Writer, Reuse

_SMALL_LAYER = 32  # a layer is small if the image has over this many times its entries


class ImageBuilder:
    """A context manager. Paths start at the image's top, and missing parents are made as root's, 0755."""

    def __init__(
        self,
        path: Path,
        limits: ImageLimits | None = None,
        *,
        cancel: threading.Event | None = None,
        now: int = 0,
    ) -> None:
        """`now` is the time, in nanoseconds, of what has none of its own."""
        self._path = path
        self._budget = Budget(limits or ImageLimits(), cancel)
        self.names = Names(self._budget, now)
        self._placed_entries = 0

    def __enter__(self) -> Self:
        descriptor, self._temporary = tempfile.mkstemp(dir=self._path.parent, prefix=".rootfs-")
        self._cleanup = ExitStack()
        self._cleanup.callback(Path(self._temporary).unlink, missing_ok=True)
        self._blocks = BlockFile(self._cleanup.enter_context(open(descriptor, "r+b", CHUNK)), self._budget)
        self._writer = Ext4Writer(self._blocks, self._budget)
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def start_from(self, base: Ext4Reader) -> None:
        """Begin with all of an image that `is_own`, and use up its reader. Only before anything is added.

        What does not change keeps its blocks and its inode. The base's files count against the limits.
        If the reader has no file, their content is left out, and `reuse` says where it belongs.
        """
        self.names.root = base.names.root
        files = set[Node]()
        for parts, node in walk(self.names.root):
            self._budget.entry()
            self._budget.text(len(parts[-1]))
            files.add(node)
        self._budget.content(sum(node.size for node in files))
        self._writer.start_from(base)

    def end_layer(self) -> None:
        """Lay out what is there now, so that all images which begin like this one share those blocks."""
        # It visits every node. Small layers wait for the next, so that many of them cost no quadratic time.
        if (self._budget.entries - self._placed_entries) * _SMALL_LAYER >= self._budget.entries:
            self._placed_entries = self._budget.entries
            self._writer.place(self.names.root)

    def add_tar(
        self,
        stream: Readable,
        *,
        beneath: str = "",
        whiteouts: bool = False,
        what: str = "The archive",
        needs_end: bool = True,
        owner: tuple[int, int] | None = None,
    ) -> None:
        """Lay an uncompressed tar over what is there. Errors call it `what`.

        It is read up to its end mark, which may be missing only without `needs_end`. `owner` replaces
        those of its entries.
        """
        if (top := split(beneath)) and self.names.find(top) is None:
            self.add_folder(beneath)
        unpack(
            members(stream, self._budget, what, needs_end=needs_end),
            self.names,
            lambda info, content: self._blocks.append(content),
            self._budget,
            beneath=top,
            whiteouts=whiteouts,
            owner=owner,
        )

    def add_changes(self, stream: Readable) -> None:
        """Apply an incremental archive, in which no name has a special meaning."""
        entries = pruning(members(stream, self._budget, "The archive of changes"), self.names, self._budget)
        unpack(entries, self.names, lambda info, content: self._blocks.append(content), self._budget)

    def reuse(self) -> Reuse:
        """Only after `finish`."""
        return self._writer.reuse(self.names.root)

    def add_file(self, path: str, stream: Readable, *, mode: int = 0o644, uid: int = 0) -> None:
        """Add all that the stream holds as one file."""
        self.fill(node := Node(stat.S_IFREG | mode & 0o7777, uid, mtime=self.names.now), chunks(stream))
        self.put(split(path), node)

    def fill(self, node: Node, content: Iterable[bytes]) -> None:
        """Give a file its content, before it is `put`."""

        def counted() -> Iterator[bytes]:
            for chunk in content:
                self._budget.check()
                self._budget.content(len(chunk))
                node.size += len(chunk)
                yield chunk

        node.size = 0
        node.start = self._blocks.append(counted())

    def put(self, parts: Parts, node: Node) -> None:
        self._budget.entry()
        self.names.put(parts, node)

    def add_folder(self, path: str) -> None:
        self.put(split(path), Node(stat.S_IFDIR | 0o755, mtime=self.names.now, children={}))

    def read(self, node: Node | None, limit: int) -> bytes:
        """The start of a file found in `names`, or nothing if it is no file. Only before `finish`."""
        return b"".join(self._blocks.read(node.start, min(node.size, limit))) if node else b""

    def content(self, node: Node) -> Iterator[bytes]:
        """Of a file found in `names`. Only before `finish`."""
        return self._blocks.read(node.start, node.size)

    @contextmanager
    def separate_layer(self) -> Iterator[None]:
        """What is added within starts from an empty tree, and is laid over the image at the end."""
        image, self.names = self.names, Names(self._budget, self.names.now)
        try:
            yield
        finally:
            layer, self.names = self.names, image
        image.begin_layer(whiteouts=False)
        for parts, node in list(walk(layer.root)):
            image.put(parts, node if node.children is None else replace(node, children={}))

    def finish(self) -> int:
        """Return the number of files, folders and links in the image."""
        entries = self._writer.finish(self.names.root)
        os.chmod(self._temporary, 0o644)
        os.replace(self._temporary, self._path)
        return entries

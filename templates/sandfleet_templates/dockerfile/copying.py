"""COPY, ADD and WORKDIR, which need no VM."""

import fnmatch
import hashlib
import posixpath
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO

from sandfleet.errors import InvalidRequest
from sandfleet_templates.rootfs import ImageBuilder
from sandfleet_templates.rootfs.compression import Decompressed
from sandfleet_templates.rootfs.nodes import Node, Parts, decode, split, walk
from sandfleet_templates.rootfs.tar import read_fully
from sandfleet_templates.rootfs.trees import ReadableTree, copy_tree, head

_WILD = re.compile(r"[*?\[]")
_MAX_MATCHES = 100_000
_LARGEST_TABLE = 1 << 20
_TAR_PROBE_SIZE = 4 << 20  # bzip2 gives nothing before the end of its first block


def matches(tree: ReadableTree, pattern: str) -> list[tuple[bytes, Node]]:
    """Each with its own name. A link that is named is followed, within the tree."""
    paths: list[list[bytes]] = [[]]
    for part in split(pattern):
        if _WILD.search(text := decode(part)):
            fits = re.compile(fnmatch.translate(text.replace("[^", "[!"))).match  # which never backtracks far
            folders = [(path, tree.names.find(path)) for path in paths]
            paths = [
                [*path, name]
                for path, folder in folders
                for name in sorted(folder.children or () if folder else ())
                if fits(decode(name))
            ]
        else:
            paths = [[*path, part] for path in paths]
        if len(paths) > _MAX_MATCHES:
            raise InvalidRequest(
                f"{pattern!r:.200} matches more than {_MAX_MATCHES} paths; copy their folder"
            )
    nodes = [(path, tree.names.find(path) or tree.names.find(path, follow=False)) for path in paths]
    found = [(path[-1] if path else b"", node) for path, node in nodes if node]
    if not found and not _WILD.search(pattern):
        raise InvalidRequest(f"there is no {pattern!r:.200} to copy, or .dockerignore excludes it")
    return found


class _Stream:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._chunk = chunks, BytesIO()

    def read(self, size: int) -> bytes:
        if data := self._chunk.read(size):
            return data
        self._chunk = BytesIO(next(self._chunks, b""))
        return self._chunk.read(size)


@dataclass(frozen=True)
class CopyStep:
    tree: ReadableTree | None
    sources: Sequence[tuple[bytes, Node]]
    documents: Sequence[tuple[bytes, bytes]]  # names and contents
    target: str  # absolute
    into_folder: bool
    owner: str | None
    mode: int | None
    unpacks: bool

    def identity(self) -> str:
        """A hash of all that it copies, except the times."""
        total = hashlib.sha256(repr([self.documents, self.target, self.into_folder]).encode())
        total.update(repr([self.owner, self.mode, self.unpacks]).encode())
        for name, top in self.sources:
            assert self.tree
            for parts, node in ((), top), *walk(top):
                device = node.start * (stat.S_ISCHR(node.mode) or stat.S_ISBLK(node.mode))
                inode = node.mode, node.uid, node.gid, node.size, node.target, node.xattrs, device
                total.update(repr((name, parts, *inode)).encode())
                for chunk in self.tree.content(node) if node.size else ():
                    total.update(chunk)
        return total.hexdigest()

    def apply(self, builder: ImageBuilder) -> None:
        target, owner = split(self.target), find_owner(builder, self.owner) if self.owner else None
        into_folder = self.into_folder or ((old := builder.names.find(target)) and old.children is not None)
        if len(self.sources) + len(self.documents) > 1 and not into_folder:
            raise InvalidRequest("with several sources, the target must be a folder: end it with /")

        def adjust(node: Node) -> None:
            node.uid, node.gid = owner or (node.uid, node.gid)
            if self.mode is not None and not node.target:
                node.mode = stat.S_IFMT(node.mode) | self.mode

        for name, node in self.sources:
            assert self.tree
            unpacks = self.unpacks and _is_tar(self.tree, node)
            fills = unpacks or node.children is not None
            place = [*target, name] if into_folder and not fills else target
            make_folder(builder, place if fills else place[:-1], owner)
            if unpacks:
                what = f"{decode(name)!r:.200}"
                builder.add_tar(
                    Decompressed(_Stream(self.tree.content(node)), what), beneath=self.target, what=what
                )
            else:
                copy_tree(builder, place, self.tree, node, adjust)
        for name, content in self.documents:
            place = [*target, name] if into_folder else target
            make_folder(builder, place[:-1], owner)
            builder.fill(node := Node(stat.S_IFREG | 0o644), [content])
            adjust(node)
            builder.put(place, node)


def _is_tar(tree: ReadableTree, node: Node) -> bool:
    try:
        return read_fully(Decompressed(BytesIO(head(tree, node, _TAR_PROBE_SIZE)), ""), 262)[257:] == b"ustar"
    except InvalidRequest:
        return False


def make_folder(builder: ImageBuilder, parts: Parts, owner: tuple[int, int] | None) -> None:
    for depth in range(1, len(parts) + 1):
        if (found := builder.names.find(parts[:depth])) is None:
            builder.put(parts[:depth], Node(stat.S_IFDIR | 0o755, *owner or (0, 0), children={}))
        elif found.children is None:
            raise InvalidRequest(f"/{decode(b'/'.join(parts[:depth])):.200} is a file, and not a folder")


def find_owner(builder: ImageBuilder, text: str) -> tuple[int, int]:
    """`USER[:GROUP]` by the image's own tables."""

    def look_up(name: str, table: str) -> tuple[int, int]:
        if re.fullmatch(r"[0-9]{1,9}", name):
            return int(name), int(name)
        rows = builder.read(builder.names.find(split(posixpath.join("etc", table))), _LARGEST_TABLE)
        entry = re.escape(name.encode()) + rb":[^:\n]*:([0-9]{1,9}):([0-9]{1,9}(?=:))?"
        if row := re.search(rb"(?m)^" + entry, rows):
            return int(row[1]), int(row[2] or row[1])
        if name == "root":
            return 0, 0
        raise InvalidRequest(f"the image's /etc/{table} has no {name!r:.70}")

    user, _, group = text.partition(":")
    uid, gid = look_up(user, "passwd")
    return uid, look_up(group, "group")[0] if group else gid

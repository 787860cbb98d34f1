"""A file system's names in memory, with links resolved as if its top were `/`."""

import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sandfleet.errors import InvalidRequest
from sandfleet_templates.rootfs.budget import Budget

Parts = Sequence[bytes]
_MAX_LINKS = 40  # as in Linux


@dataclass(slots=True, eq=False)
class Node:
    """An inode. Hard links share one."""

    mode: int
    uid: int = 0
    gid: int = 0
    mtime: int = 0  # nanoseconds
    size: int = 0
    start: int = 0  # where the content is kept; for a device, major << 20 | minor
    target: bytes = b""
    xattrs: tuple[tuple[bytes, bytes], ...] = ()
    children: "dict[bytes, Node] | None" = None
    number: int = 0  # this and `links` are counted when the image is written
    links: int = 0
    replaces: int = 0  # the number of what had its name before


def encode(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def decode(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def show(parts: Parts) -> str:
    return f"{decode(b'/'.join(parts))!r:.200}"


def split(name: str) -> list[bytes]:
    """The parts of a path. `..` stops at the top."""
    raw = encode(name)
    parts: list[bytes] = []
    for part in raw.split(b"/"):
        if part == b"..":
            del parts[-1:]
        elif part not in (b"", b"."):
            parts.append(part)
    if b"\0" in raw or len(raw) > 4095:
        raise InvalidRequest(f"The path {name!r:.200} has a NUL byte or is longer than 4095 bytes.")
    return parts


def walk(top: Node) -> Iterator[tuple[tuple[bytes, ...], Node]]:
    """All beneath `top`, sorted, each folder before its content."""
    path: list[bytes] = []
    stack = [iter(sorted((top.children or {}).items()))]
    while stack:
        if (entry := next(stack[-1], None)) is None:
            stack.pop()
            del path[-1:]
            continue
        name, node = entry
        yield (*path, name), node
        if node.children:
            path.append(name)
            stack.append(iter(sorted(node.children.items())))


class Names:
    def __init__(self, budget: Budget, now: int = 0) -> None:
        """`now` is the time of the folders that it makes of its own accord."""
        self.root = Node(stat.S_IFDIR | 0o755, mtime=now, children={})
        self._budget, self.now = budget, now
        # A whiteout hides only what earlier layers made, wherever in its own layer it stands.
        self._fresh: dict[Node, set[bytes]] | None = None
        self._opaque: set[Node] = set()

    def begin_layer(self, *, whiteouts: bool) -> None:
        self._fresh, self._opaque = {} if whiteouts else None, set()

    def find(self, parts: Parts, *, follow: bool = True) -> Node | None:
        if follow or not parts:
            return self._resolve(parts, make=False)
        folder = self._resolve(parts[:-1], make=False)
        return (folder.children or {}).get(parts[-1]) if folder else None

    def real_path(self, parts: Parts) -> list[bytes]:
        """The same place by a path with no link in it. Its end need not exist."""
        path, trail, pending, links = list[bytes](), list[Node | None]([self.root]), list(reversed(parts)), 0
        while pending:
            if (name := pending.pop()) == b"..":
                del path[-1:], trail[max(1, len(trail) - 1) :]
                continue
            node = (folder.children or {}).get(name) if (folder := trail[-1]) else None
            if not (node and node.target):
                path.append(name)
                trail.append(node)
                continue
            if (links := links + 1) > _MAX_LINKS:
                raise InvalidRequest(f"{show(parts)} leads through a loop of links.")
            self._budget.work(len(node.target))
            if node.target.startswith(b"/"):
                del path[:], trail[1:]
            pending += [part for part in reversed(node.target.split(b"/")) if part not in (b"", b".")]
        return path

    def put(self, parts: Parts, node: Node) -> None:
        """A folder over a folder keeps the content. Anything else replaces what was there."""
        old: Node | None = self.root
        if parts:
            folder = self._resolve(parts[:-1], make=True)
            if folder is None or folder.children is None:
                raise InvalidRequest(f"Cannot add {show(parts)}: a file or a loop of links is in its path.")
            old = folder.children.get(parts[-1])
            merges = old is not None and old.children is not None and node.children is not None
            self._attach(folder, parts[-1], old if old and merges else node)
        elif node.children is None:
            raise InvalidRequest("The top of an image must be a folder, but an entry there is not.")
        if old and old.children is not None and node.children is not None:
            old.mode, old.uid, old.gid = node.mode, node.uid, node.gid
            old.mtime, old.xattrs = node.mtime, node.xattrs

    def white_out(self, parent: Parts, name: bytes | None) -> None:
        """Hide what earlier layers put at `name`, or with None, in all of the folder."""
        assert self._fresh is not None
        folder = self._resolve(parent, make=name is None)
        if folder is None or not folder.children:
            return
        if name is not None:
            if name not in self._fresh.get(folder, ()):
                folder.children.pop(name, None)
                return
            folder = folder.children[name]
        pending = [folder]
        while pending:
            folder = pending.pop()
            if folder.children and folder not in self._opaque:
                self._opaque.add(folder)
                folder.children = {kept: folder.children[kept] for kept in self._fresh.get(folder, ())}
                pending += folder.children.values()

    def _attach(self, folder: Node, name: bytes, node: Node) -> None:
        assert folder.children is not None
        if len(name) > 255:
            raise InvalidRequest(f"The name {show([name])} is longer than 255 bytes.")
        if (old := folder.children.get(name)) is None:
            self._budget.text(len(name))
        elif old is not node:
            node.replaces = old.number or old.replaces
        folder.children[name] = node
        if self._fresh is not None:
            self._fresh.setdefault(folder, set()).add(name)

    def _resolve(self, parts: Parts, *, make: bool) -> Node | None:
        trail, pending, links = [self.root], list(reversed(parts)), 0
        while pending:
            name, folder = pending.pop(), trail[-1]
            if folder.children is None:
                return None
            if name == b"..":
                del trail[max(1, len(trail) - 1) :]
                continue
            if (node := folder.children.get(name)) is None:
                if not make:
                    return None
                self._budget.entry()
                node = Node(stat.S_IFDIR | 0o755, mtime=self.now, children={})
            if node.target:
                if (links := links + 1) > _MAX_LINKS:
                    return None
                self._budget.work(len(node.target))
                if node.target.startswith(b"/"):
                    del trail[1:]
                pending += [part for part in reversed(node.target.split(b"/")) if part not in (b"", b".")]
                continue
            if make:
                self._attach(folder, name, node)
            trail.append(node)
        return trail[-1]

"""COPY, ADD and WORKDIR, which need no VM."""

import posixpath
import re
import stat
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from io import BytesIO
from itertools import zip_longest

from sandfleet.errors import InvalidRequest
from sandfleet.models.dockerfile.actions import CopyAction, FolderAction, InlineFile
from sandfleet_templates.dockerfile.selection import SourceSelection
from sandfleet_templates.models import Progress
from sandfleet_templates.progress import silent
from sandfleet_templates.rootfs import ImageBuilder
from sandfleet_templates.rootfs.budget import Budget
from sandfleet_templates.rootfs.compression import Decompressed
from sandfleet_templates.rootfs.nodes import Names, Node, Parts, decode, encode, show, split
from sandfleet_templates.rootfs.tar import read_fully
from sandfleet_templates.rootfs.trees import ReadableTree, head

_LARGEST_TABLE = 1 << 20
_TAR_PROBE_SIZE = 4 << 20  # bzip2 gives nothing before the end of its first block

FileOwner = tuple[int, int]


class _Stream:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._chunk = chunks, BytesIO()

    def read(self, size: int) -> bytes:
        if data := self._chunk.read(size):
            return data
        self._chunk = BytesIO(next(self._chunks, b""))
        return self._chunk.read(size)


@dataclass
class _InlineTree:
    names: Names
    data: bytes

    def content(self, node: Node) -> Iterator[bytes]:
        yield self.data


def inline_selection(file: InlineFile, budget: Budget, now: int) -> SourceSelection:
    tree = _InlineTree(Names(budget), encode(file.text))
    name = b"".join(split(file.name)[-1:])
    return SourceSelection(tree, name, Node(stat.S_IFREG | 0o644, mtime=now, size=len(tree.data)))


def copy(
    action: CopyAction, selections: Sequence[SourceSelection], warn: Progress, builder: ImageBuilder
) -> None:
    owner = find_owner(builder, action.owner, warn) if action.owner else None
    with builder.separate_layer() if action.link else nullcontext():
        for selection in selections:
            _Copier(builder, action, owner, selection).copy()


class _Copier:
    """Copies one source."""

    def __init__(
        self, builder: ImageBuilder, action: CopyAction, owner: FileOwner | None, selection: SourceSelection
    ) -> None:
        self._builder, self._action, self._owner, self._selection = builder, action, owner, selection
        self._names, self._tree = builder.names, selection.tree
        self._copies: dict[Node, Node] = {}  # so that hard links stay such

    def copy(self) -> None:
        selection, action = self._selection, self._action
        self._names.begin_layer(whiteouts=False)
        target = self._names.real_path(split(action.target))
        if selection.may_unpack and _is_tar(self._tree, selection.top):
            self._unpack(target)
            return
        # BuildKit gives an octal --chmod to the folders that it makes, too.
        mode = 0o755 if not action.mode or action.mode.octal is None else action.mode.octal & 0o777
        if selection.top.children is None:
            if action.into_folder or ((old := self._names.find(target)) and old.children is not None):
                target.append(selection.name)
            make_folders(self._builder, target[:-1], self._owner, mode)
            self._put_file(target, selection.top)
            return
        make_folders(self._builder, target, self._owner, mode)
        for parts, node, is_wanted in selection.entries:
            if node.children is None:
                self._put_file([*target, *parts], node)
            else:
                self._put_folder([*target, *parts], node, is_wanted)

    def _unpack(self, target: Parts) -> None:
        make_folders(self._builder, target, self._owner)
        folder, what = self._names.find(target), f"{decode(self._selection.name)!r:.200}"
        assert folder
        before = replace(folder)
        content = Decompressed(_Stream(self._tree.content(self._selection.top)), what)
        beneath = decode(b"/".join(target))
        self._builder.add_tar(content, beneath=beneath, what=what, needs_end=False, owner=self._owner)
        folder.mode, folder.uid, folder.gid = before.mode, before.uid, before.gid  # whatever its `./` says

    def _adjusted(self, node: Node) -> Node:
        uid, gid = self._owner or (node.uid, node.gid)
        mode = self._action.mode.apply(node.mode) if self._action.mode and not node.target else node.mode
        return replace(node, mode=mode, uid=uid, gid=gid, children=None if node.children is None else {})

    def _put_folder(self, path: Parts, node: Node, is_wanted: bool) -> None:
        if (old := self._names.find(path, follow=False)) and old.children is None:
            # BuildKit refuses a link here too, though it can only mean the folder that it leads to.
            if not ((linked := self._names.find(path)) and linked.children is not None):
                raise InvalidRequest(f"cannot copy a folder over the file {show(path)}")
        elif old and not is_wanted:
            old.mode = node.mode
        else:
            self._builder.put(path, self._adjusted(node))

    def _put_file(self, path: Parts, node: Node) -> None:
        if (old := self._names.find(path, follow=False)) and old.children is not None:
            raise InvalidRequest(f"cannot copy a file over the folder {show(path)}")
        if node not in self._copies:
            self._copies[node] = made = self._adjusted(node)
            if stat.S_ISREG(node.mode):
                self._builder.fill(made, self._tree.content(node))
                # What an earlier, perhaps cached, RUN has made from this file is still up to date.
                if old and old.mtime < made.mtime and self._is_same(old, made):
                    made.mtime = old.mtime
        self._builder.put(path, self._copies[node])

    def _is_same(self, old: Node, new: Node) -> bool:
        if not stat.S_ISREG(old.mode) or old.size != new.size:
            return False
        pairs = zip_longest(self._builder.content(old), self._builder.content(new))
        return all(one == other for one, other in pairs)


def _is_tar(tree: ReadableTree, node: Node) -> bool:
    try:
        block = read_fully(Decompressed(BytesIO(head(tree, node, _TAR_PROBE_SIZE)), ""), tarfile.BLOCKSIZE)
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except (InvalidRequest, tarfile.TarError):
        return False
    return True


def make_workdir(action: FolderAction, epoch: int | None, builder: ImageBuilder) -> None:
    path = builder.names.real_path(split(action.path))
    if (found := builder.names.find(path)) is None or found.children is None:
        owner = find_owner(builder, action.owner, silent)  # USER may name someone whom a later step adds
        for folder in make_folders(builder, path, owner):
            folder.mtime = folder.mtime if epoch is None else epoch * 10**9


def make_folders(
    builder: ImageBuilder, parts: Parts, owner: FileOwner | None, mode: int = 0o755
) -> list[Node]:
    """Return those that were missing."""
    made = []
    for depth in range(1, len(parts) + 1):
        if (found := builder.names.find(parts[:depth])) is None:
            made.append(Node(stat.S_IFDIR | mode, *owner or (0, 0), mtime=builder.names.now, children={}))
            builder.put(parts[:depth], made[-1])
        elif found.children is None:
            raise InvalidRequest(f"/{decode(b'/'.join(parts[:depth])):.200} is a file, and not a folder")
    return made


def find_owner(builder: ImageBuilder, text: str, warn: Progress) -> FileOwner:
    """`USER[:GROUP]` by the image's own tables. As in BuildKit, a name that they lack counts as not given."""

    def look_up(name: str, table: str, default: int) -> FileOwner:
        if re.fullmatch(r"[0-9]{1,10}", name) and int(name) < 2**32:
            return int(name), int(name)
        rows = builder.read(builder.names.find(split(posixpath.join("etc", table))), _LARGEST_TABLE)
        entry = re.escape(name.encode()) + rb":[^:\n]*:([0-3]?[0-9]{1,9}):([0-3]?[0-9]{1,9}(?=:))?"
        if row := re.search(rb"(?m)^" + entry, rows):
            return int(row[1]), int(row[2] or row[1])
        if name in ("root", ""):  # the latter is a variable that was not set
            return 0, 0
        warn(f"the image's /etc/{table} has no {name!r:.70}, so the id is {default}")
        return default, default

    user, _, group = text.partition(":")
    uid, gid = look_up(user, "passwd", 0)
    return uid, look_up(group, "group", gid)[0] if group else gid

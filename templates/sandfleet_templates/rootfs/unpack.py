"""Applies the entries of a tar stream to a tree of names."""

import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal

from sandfleet.errors import InvalidRequest
from sandfleet_templates.rootfs.budget import Budget
from sandfleet_templates.rootfs.nodes import Names, Node, Parts, encode, show, split

XATTR = "SCHILY.xattr."
KINDS = {
    tarfile.DIRTYPE: stat.S_IFDIR,
    tarfile.SYMTYPE: stat.S_IFLNK,
    tarfile.CHRTYPE: stat.S_IFCHR,
    tarfile.BLKTYPE: stat.S_IFBLK,
    tarfile.FIFOTYPE: stat.S_IFIFO,
}
_WHITEOUT, _OPAQUE = b".wh.", b".wh..wh..opq"
_EARLIEST, _LATEST = Decimal(-(2**31)), Decimal(2**34 - 2**31 - 1)  # the times that ext4 can hold

Store = Callable[[tarfile.TarInfo, Iterator[bytes]], int]
"""Keeps a file's content, and says where."""


def unpack(
    entries: Iterable[tuple[tarfile.TarInfo, Iterator[bytes]]],
    names: Names,
    store: Store,
    budget: Budget,
    *,
    beneath: Parts = (),
    whiteouts: bool = False,
    owner: tuple[int, int] | None = None,
) -> None:
    names.begin_layer(whiteouts=whiteouts)
    for info, content in entries:
        own = split(info.name)
        parts = [*beneath, *own]
        if whiteouts and own and own[-1].startswith(_WHITEOUT):
            names.white_out(parts[:-1], None if own[-1] == _OPAQUE else own[-1].removeprefix(_WHITEOUT))
        elif info.islnk():
            node = names.find([*beneath, *split(info.linkname)], follow=False)
            if node is None or node.children is not None:
                raise InvalidRequest(f"{show(own)} is a hard link to {info.linkname!r:.200}, not to a file.")
            names.put(parts, node)
        elif info.type != b"V":  # GNU's volume label
            node = _node(info)
            node.uid, node.gid = owner or (node.uid, node.gid)
            budget.text(len(node.target) + sum(len(key) + len(value) + 64 for key, value in node.xattrs))
            if info.isreg():
                node.size, node.start = info.size, store(info, content)
            names.put(parts, node)


def _node(info: tarfile.TarInfo) -> Node:
    def refuse(cause: str) -> InvalidRequest:
        return InvalidRequest(f"Cannot unpack {info.name!r:.200}: {cause}.")

    if (kind := stat.S_IFREG if info.isreg() else KINDS.get(info.type)) is None:
        raise refuse(f"its tar type {info.type!r} is unknown")
    if not (0 <= info.uid < 2**32 and 0 <= info.gid < 2**32):
        raise refuse("its owner or group is out of range")
    node = Node(kind | info.mode & 0o7777, info.uid, info.gid, _nanoseconds(info))
    if info.pax_headers:
        found = ((key, value) for key, value in info.pax_headers.items() if key.startswith(XATTR))
        node.xattrs = tuple(sorted((encode(key[len(XATTR) :]), encode(value)) for key, value in found))
    if info.isdir():
        node.children = {}
    elif info.issym():
        node.mode, node.target = kind | 0o777, encode(info.linkname)
        if not 0 < len(node.target) < 4096 or b"\0" in node.target:
            raise refuse("its link is empty, longer than 4095 bytes or has a NUL byte")
    elif info.ischr() or info.isblk():
        if not (0 <= info.devmajor < 2**12 and 0 <= info.devminor < 2**20):
            raise refuse("its device number is out of range")
        node.start = info.devmajor << 20 | info.devminor
    return node


def _nanoseconds(info: tarfile.TarInfo) -> int:
    try:
        seconds = Decimal(info.pax_headers.get("mtime", info.mtime))  # a float would lose digits
        return int(max(_EARLIEST, min(seconds, _LATEST)) * 10**9)
    except ArithmeticError:
        return 0

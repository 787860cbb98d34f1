"""Folders in ext4's format. Large ones get a hash index, without which each look-up reads all names."""

import stat
import struct
from collections.abc import Iterable, Iterator

from sandfleet_templates.rootfs.nodes import Node
from sandfleet_templates.rootfs.xattrs import BLOCK

_KINDS = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFCHR, stat.S_IFBLK, stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFLNK)
_TYPES = {kind: number for number, kind in enumerate(_KINDS, 1)}
_IN_ROOT, _IN_NODE = (BLOCK - 32) // 8, (BLOCK - 8) // 8

Entry = tuple[bytes, Node]


def pack(folder: Node, parent: Node) -> list[bytes]:
    """The folder's blocks. If there are several, the first is an index."""
    dots = [(b".", folder), (b"..", parent)]
    entries = sorted((folder.children or {}).items())
    if _fits_one_block(folder):
        return [_block(dots + entries)]
    entries.sort(key=lambda entry: _hash(entry[0]))
    blocks: list[bytes] = []
    index, previous = [], -1
    for leaf in _leaves(entries):
        blocks.append(_block(leaf))
        first = _hash(leaf[0][0])
        index.append((first | (first == previous), len(blocks)))  # the low bit: this hash began earlier
        previous = _hash(leaf[-1][0])
    if deep := len(index) > _IN_ROOT:
        leaves, index = index, []
        for at in range(0, len(leaves), _IN_NODE):
            blocks.append(struct.pack("<IH2x", 0, BLOCK) + _index(leaves[at : at + _IN_NODE], _IN_NODE))
            index.append((leaves[at][0], len(blocks)))
    if len(index) > _IN_ROOT:
        raise ValueError("it holds too many names")
    return [_block(dots)[:24] + struct.pack("<IBBBB", 0, 0, 8, deep, 0) + _index(index, _IN_ROOT), *blocks]


def length(folder: Node) -> int:
    """How many blocks `pack` gives."""
    return 1 if _fits_one_block(folder) else len(pack(folder, folder))


def _fits_one_block(folder: Node) -> bool:
    return sum(map(_length, folder.children or ())) <= BLOCK - 24


def _length(name: bytes) -> int:
    return (len(name) + 11) & ~3


def _leaves(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    leaf: list[Entry] = []
    used = 0
    for entry in entries:
        if used + _length(entry[0]) > BLOCK:
            yield leaf
            leaf, used = [], 0
        leaf.append(entry)
        used += _length(entry[0])
    yield leaf


def _block(entries: list[Entry]) -> bytes:
    block = bytearray()
    for count, (name, node) in enumerate(entries, 1):
        size = _length(name) if count < len(entries) else BLOCK - len(block)
        head = struct.pack("<IHBB", node.number, size, len(name), _TYPES[stat.S_IFMT(node.mode)])
        block += (head + name).ljust(size, b"\0")
    return bytes(block)


def _index(entries: list[tuple[int, int]], room: int) -> bytes:
    rest = b"".join(struct.pack("<II", *entry) for entry in entries[1:])
    return (struct.pack("<HHI", room, len(entries), entries[0][1]) + rest).ljust(room * 8, b"\0")


def _hash(name: bytes) -> int:
    """ext4's "legacy" hash, the cheapest of the three to compute here."""
    current, before = 0x12A3FE2D, 0x37ABE8F9
    for byte in name:
        mixed = (before + (current ^ byte * 7152373)) & 0xFFFFFFFF
        current, before = mixed - 0x7FFFFFFF if mixed >> 31 else mixed, current
    return min(current << 1 & 0xFFFFFFFF, 0xFFFFFFFC)

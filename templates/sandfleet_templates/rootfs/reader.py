"""Reads an ext4 image that this package or mke2fs wrote. Never give it a disk that a guest could write."""

import os
import stat
import struct
from collections.abc import Callable, Iterator
from typing import IO

from sandfleet_templates.rootfs import xattrs
from sandfleet_templates.rootfs.blocks import BlockRun
from sandfleet_templates.rootfs.budget import Budget
from sandfleet_templates.rootfs.nodes import Names, Node
from sandfleet_templates.rootfs.tar import CHUNK
from sandfleet_templates.rootfs.xattrs import BLOCK

UUID = b"sandfleet rootfs"  # of all that this package has ever written
_INODE, _ROOT = 256, 2
_UNWRITTEN = 1 << 15  # an extent longer than this is that much shorter, and reads as zeros
_FIELDS = struct.Struct("<HHI8xI4xH14x60s4xII8xHH4xH6xI")


class Ext4Reader:
    """Of a file that stays open while it is used, or of what a function of offset and size reads."""

    def __init__(self, source: IO[bytes] | Callable[[int, int], bytes], budget: Budget) -> None:
        self.file, self._budget = None if callable(source) else source, budget
        self._read = source if callable(source) else lambda at, size: os.pread(source.fileno(), size, at)
        (self._group_inodes,) = struct.unpack("<I", self._read(1024 + 0x28, 4))
        self._tables: dict[int, int] = {}
        self.names = Names(budget)
        self.names.root = self._node(_ROOT)
        pending, linked = [self.names.root], dict[int, Node]()
        while pending:
            budget.check()
            folder = pending.pop()
            assert folder.children is not None
            for name, number in self._entries(folder):
                folder.children[name] = node = linked.get(number) or self._node(number)
                if node.children is None:
                    linked[number] = node
                else:
                    pending.append(node)

    @property
    def is_own(self) -> bool:
        """Whether `Ext4Writer` laid it out."""
        return self._read(1024 + 0x68, len(UUID)) == UUID

    @property
    def tables_start(self) -> int:
        """The first block of the inodes. If it `is_own`, all nodes' blocks lie before it."""
        return self._tables[0]

    def placement(self, node: Node) -> tuple[int, BlockRun]:
        """The first block of a file's content, and a node's metadata. Only if it `is_own`."""
        inode = self._inode(node.number)
        sectors, body, attribute_block = struct.unpack_from("<28xI8x60s4xI", inode)
        content_blocks = -(-node.size // BLOCK)
        length = sectors // (BLOCK // 512) - content_blocks
        if content_blocks + length == bool(attribute_block):  # it has no extents
            return 0, BlockRun(attribute_block, length)
        _, _, start = next(self._extents(body))
        if not node.size:
            return 0, BlockRun(start, length)
        depth, first_leaf = struct.unpack_from("<6xH8xI", body)
        return start, BlockRun(first_leaf if depth else attribute_block, length)

    def content(self, node: Node) -> Iterator[bytes]:
        _, _, low, _, _, body, _, high, *_ = _FIELDS.unpack_from(self._inode(node.number))
        size, done = low | high << 32, 0
        for first, count, block in (*self._extents(body), (-(-size // BLOCK), 0, 0)):
            start, end = min(first * BLOCK, size), min((first + count) * BLOCK, size)
            yield from (bytes(min(CHUNK, start - at)) for at in range(done, start, CHUNK))
            for at in range(start, end, CHUNK):
                self._budget.check()
                yield self._read(block * BLOCK + at - start, min(CHUNK, end - at))
            done = end

    def _inode(self, number: int) -> bytes:
        group, index = divmod(number - 1, self._group_inodes)
        if group not in self._tables:
            (self._tables[group],) = struct.unpack("<I", self._read(BLOCK + 32 * group + 8, 4))
        return self._read(self._tables[group] * BLOCK + index * _INODE, _INODE)

    def _node(self, number: int) -> Node:
        inode = self._inode(number)
        mode, uid, size, time, gid, body, block, high, more_uid, more_gid, extra, fine = _FIELDS.unpack_from(
            inode
        )
        seconds = (time ^ 1 << 31) - (1 << 31) + ((fine & 3) << 32)
        node = Node(
            mode, uid | more_uid << 16, gid | more_gid << 16, seconds * 10**9 + (fine >> 2), number=number
        )
        node.xattrs = xattrs.unpack(inode[128 + extra :], self._read(block * BLOCK, BLOCK) if block else b"")
        if stat.S_ISREG(mode):
            node.size = size | high << 32
        elif stat.S_ISDIR(mode):
            node.children = {}
        elif stat.S_ISLNK(mode):
            node.target = body[:size] if size < 60 else b"".join(self.content(node))
        else:
            old, new = struct.unpack_from("<II", body)
            new = old or new
            node.start = (new >> 8 & 0xFFF) << 20 | new & 0xFF | new >> 20 << 8
        return node

    def _extents(self, level: bytes) -> Iterator[tuple[int, int, int]]:
        """Each one's first block in the file, its length, and its first block on the disk."""
        count, depth = struct.unpack_from("<2xH2xH", level)
        for at in range(12, 12 + 12 * count, 12):
            if depth:
                (block,) = struct.unpack_from("<4xI", level, at)
                yield from self._extents(self._read(block * BLOCK, BLOCK))
            elif (extent := struct.unpack_from("<IH2xI", level, at))[1] <= _UNWRITTEN:
                yield extent

    def _entries(self, folder: Node) -> Iterator[tuple[bytes, int]]:
        data, at = b"".join(self.content(folder)), 0
        while at < len(data):
            number, length, size = struct.unpack_from("<IHB", data, at)
            if number and (name := data[at + 8 : at + 8 + size]) not in (b".", b".."):
                yield name, number
            at += length

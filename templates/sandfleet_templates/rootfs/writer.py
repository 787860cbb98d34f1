"""Writes an ext4 file system front to back: contents, then folders, then inodes and bitmaps.

With `flex_bg` the tables may lie anywhere, and with `sparse_super2` no spare superblock interrupts the
contents. So each file is one run of blocks, and the size need not be known at the start.
The format is in the kernel's Documentation/filesystems/ext4.
"""

import os
import stat
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from sandfleet.errors import InvalidRequest
from sandfleet_templates.rootfs import folders, xattrs
from sandfleet_templates.rootfs.budget import Budget
from sandfleet_templates.rootfs.nodes import Node, show, walk
from sandfleet_templates.rootfs.tar import CHUNK
from sandfleet_templates.rootfs.xattrs import BLOCK

_INODE = 256
_ROOT, _FIRST_INODE = 2, 11
_FIRST_BLOCK = 17  # after the superblock and the descriptors of up to 2048 groups
_BITS = BLOCK * 8  # the most blocks or inodes in a group, and blocks in an extent
_EXTENTS_IN_BLOCK = (BLOCK - 12) // 12
_MAX_LINKS = 65000
_EXTENTS_FLAG, _INDEX_FLAG = 0x80000, 0x1000
_COMPAT = 0x8 | 0x20 | 0x200  # ext_attr, dir_index, sparse_super2
_INCOMPAT = 0x2 | 0x40 | 0x200  # filetype, extent, flex_bg
_RO_COMPAT = 0x1 | 0x2 | 0x8 | 0x20 | 0x40  # sparse_super, large_file, huge_file, dir_nlink, extra_isize


def _ceil(amount: int, unit: int) -> int:
    return -(-amount // unit)


class Ext4Writer:
    def __init__(self, file: BinaryIO, budget: Budget) -> None:
        self._file, self._budget = file, budget
        file.seek(_FIRST_BLOCK * BLOCK)

    def append(self, chunks: Iterable[bytes]) -> int:
        """Write whole blocks, and return the number of the first."""
        start = self._file.tell()
        size = sum(map(self._file.write, chunks))
        self._file.write(bytes(-size % BLOCK))
        return start // BLOCK

    def read(self, start: int, size: int) -> Iterator[bytes]:
        for at in range(0, size, CHUNK):
            self._budget.check()
            self._file.flush()
            yield os.pread(self._file.fileno(), min(CHUNK, size - at), start * BLOCK + at)

    def finish(self, root: Node) -> int:
        """Returns the number of files, folders and links."""
        nodes, parents = _number(root)
        self._close_gaps(nodes)
        table = bytearray(_INODE * (_FIRST_INODE - 1 + len(nodes) - 1))
        for node in nodes:
            self._budget.check()
            try:
                inode = self._inode(node, parents.get(node))
            except ValueError as error:
                path = next((parts for parts, found in walk(root) if found is node), ())
                raise InvalidRequest(f"Cannot put {show(path)} in an image: {error}.") from None
            table[(node.number - 1) * _INODE : node.number * _INODE] = inode
        self._write_tables(table, [folder.number for folder in parents])
        return len(nodes) - 1

    def _close_gaps(self, nodes: list[Node]) -> None:
        """Drop the content of deleted files, which root in a guest could otherwise read from the drive."""
        end = _FIRST_BLOCK
        for node in sorted((node for node in nodes if node.size), key=lambda node: node.start):
            if node.start != end:
                self._file.seek(end * BLOCK)
                node.start = self.append(self.read(node.start, node.size))
            end += _ceil(node.size, BLOCK)
        self._file.seek(end * BLOCK)
        self._file.truncate()

    def _inode(self, node: Node, parent: Node | None) -> bytes:
        size, start, links, flags, blocks = node.size, node.start, node.links, 0, 0
        body = None
        if parent:
            content = folders.pack(node, parent)
            size, start = len(content) * BLOCK, self.append(content)
            flags = _INDEX_FLAG if len(content) > 1 else 0
            links = links if links <= _MAX_LINKS else 1  # 1 stands for "many"
        elif links > _MAX_LINKS:
            raise ValueError(f"it has more than {_MAX_LINKS} hard links")
        elif len(node.target) >= 60:
            size, start = len(node.target), self.append([node.target])
        elif node.target:
            size, body = len(node.target), node.target
        elif not stat.S_ISREG(node.mode):
            major, minor = divmod(node.start, 1 << 20)
            old, new = major << 8 | minor, minor & 0xFF | major << 8 | minor >> 8 << 20
            body = struct.pack("<II", *((old, 0) if max(major, minor) < 256 else (0, new)))
        if body is None:
            body, blocks = self._extents(start, _ceil(size, BLOCK))
            flags |= _EXTENTS_FLAG
        attributes, attribute_block = xattrs.pack(node.xattrs) if node.xattrs else b"", 0
        if len(attributes) == BLOCK:
            attributes, attribute_block, blocks = b"", self.append([attributes]), blocks + 1
        seconds, nanoseconds = divmod(node.mtime, 10**9)
        time, fine = seconds & 0xFFFFFFFF, nanoseconds << 2 | (seconds + 2**31) >> 32
        return struct.pack(
            "<HHIIII4xHHII4x60s4xII8xHH4xH2xIIIII8x96s",
            *(node.mode, node.uid & 0xFFFF, size & 0xFFFFFFFF, time, time, time, node.gid & 0xFFFF, links),
            *(blocks * (BLOCK // 512), flags, body, attribute_block, size >> 32),
            *(node.uid >> 16, node.gid >> 16, 32, fine, fine, fine, time, fine, attributes),
        )

    def _extents(self, start: int, count: int) -> tuple[bytes, int]:
        """The inode's map of a run of blocks, and the blocks that both take."""

        def level(entries: list[bytes], room: int, depth: int) -> bytes:
            return struct.pack("<HHHH4x", 0xF30A, len(entries), room, depth) + b"".join(entries)

        runs = [
            struct.pack("<IH2xI", at, min(_BITS, count - at), start + at) for at in range(0, count, _BITS)
        ]
        if len(runs) <= 4:
            return level(runs, 4, 0), count
        leaves = []
        for at in range(0, len(runs), _EXTENTS_IN_BLOCK):
            block = self.append([level(runs[at : at + _EXTENTS_IN_BLOCK], _EXTENTS_IN_BLOCK, 0)])
            leaves.append(struct.pack("<II4x", at * _BITS, block))
        return level(leaves, 4, 1), count + len(leaves)

    def _write_tables(self, table: bytearray, folder_numbers: list[int]) -> None:
        inodes, tables = len(table) // _INODE, self._file.tell() // BLOCK
        groups = _ceil(inodes, _BITS)
        while True:
            group_inodes = _ceil(inodes, groups * 16) * 16
            table_blocks = group_inodes * _INODE // BLOCK
            bitmaps = tables + groups * table_blocks
            end = bitmaps + 2 * groups
            if end <= groups * _BITS:
                break
            groups += 1
        group_blocks = max(256, _ceil(end, groups * 8) * 8)
        self._file.write(table)
        self._file.seek(bitmaps * BLOCK)
        unused = (1 << _FIRST_BLOCK) - (1 << 1 + _ceil(groups * 32, BLOCK))
        folder_counts = Counter((number - 1) // group_inodes for number in folder_numbers)
        descriptors, free_blocks = b"", 0
        for group in range(groups):
            block_map = _bitmap(end - group * group_blocks, group_blocks) & ~(0 if group else unused)
            inode_map = _bitmap(inodes - group * group_inodes, group_inodes)
            at = self.append(bits.to_bytes(BLOCK, "little") for bits in (block_map, inode_map))
            free = _BITS - block_map.bit_count(), _BITS - inode_map.bit_count()
            free_blocks += free[0]
            places = at, at + 1, tables + group * table_blocks
            descriptors += struct.pack("<IIIHHH14x", *places, *free, folder_counts[group])
        self._file.truncate(groups * group_blocks * BLOCK)
        self._file.seek(1024)
        self._file.write(_superblock(groups, group_blocks, group_inodes, free_blocks, inodes))
        self._file.seek(BLOCK)
        self._file.write(descriptors)
        self._file.flush()


def _number(root: Node) -> tuple[list[Node], dict[Node, Node]]:
    """All nodes in the order of their new inode numbers, and the parent of each folder."""
    root.number, root.links = _ROOT, 2
    nodes, parents = [root], {root: root}
    for folder in nodes:  # grows on the way
        for _, node in sorted((folder.children or {}).items()):
            if not node.number:
                node.number = _FIRST_INODE + len(nodes) - 1
                nodes.append(node)
            node.links += 1
            if node.children is not None:
                parents[node] = folder
                node.links += 1
                folder.links += 1
    return nodes, parents


def _bitmap(used: int, size: int) -> int:
    """The first `used` of `size` bits are set, and so is the rest of the block."""
    return (1 << max(0, min(used, size))) - 1 | (1 << _BITS) - (1 << size)


def _superblock(groups: int, group_blocks: int, group_inodes: int, free_blocks: int, inodes: int) -> bytes:
    block = bytearray(1024)
    all_inodes = groups * group_inodes
    struct.pack_into("<II4xII", block, 0, all_inodes, groups * group_blocks, free_blocks, all_inodes - inodes)
    struct.pack_into("<5I", block, 0x18, 2, 2, group_blocks, group_blocks, group_inodes)  # 2: 4 KiB
    struct.pack_into("<hHHH", block, 0x36, -1, 0xEF53, 1, 1)  # no mount count, magic, clean, go on at errors
    struct.pack_into("<I4xIH2xIII", block, 0x4C, 1, _FIRST_INODE, _INODE, _COMPAT, _INCOMPAT, _RO_COMPAT)
    block[0x68:0x78] = b"sandfleet rootfs"  # the UUID; fixed, so that equal input gives equal bytes
    block[0xFC] = 1  # half MD4 orders the listing of folders that have no index
    struct.pack_into("<HHI", block, 0x15C, 32, 32, 2)  # extra inode size; names hash as unsigned bytes
    block[0x174] = 4  # 16 groups to a flex group
    return bytes(block)

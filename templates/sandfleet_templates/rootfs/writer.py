"""Writes an ext4 file system: for each layer its contents and then its folders, and at the end the tables.

With `flex_bg` the tables may lie anywhere, and with `sparse_super2` no spare superblock interrupts the
contents. So each file is one run of blocks, and the size need not be known at the start. A node's other
blocks, its *metadata*, are one run too: a folder's names or a long link, extent leaves, and attributes.
Runs and inode numbers stay as they are from layer to layer, so that related images share most blocks.
The format is in the kernel's Documentation/filesystems/ext4.
"""

import stat
import struct
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sandfleet.errors import InvalidRequest
from sandfleet_templates.rootfs import folders, xattrs
from sandfleet_templates.rootfs.blocks import FIRST_BLOCK, BlockFile, BlockRun
from sandfleet_templates.rootfs.budget import MAX_SIZE, Budget
from sandfleet_templates.rootfs.nodes import Node, show, walk
from sandfleet_templates.rootfs.numbering import FIRST_INODE, Numbering
from sandfleet_templates.rootfs.reader import UUID, Ext4Reader
from sandfleet_templates.rootfs.xattrs import BLOCK

_INODE = 256
_LONG_LINK = 60  # a target of this length does not fit in the inode
_BITS = BLOCK * 8  # the most blocks or inodes in a group, and blocks in an extent
_EXTENTS_IN_BLOCK = (BLOCK - 12) // 12
_MAX_LINKS = 65000
_EXTENTS_FLAG, _INDEX_FLAG = 0x80000, 0x1000
_COMPAT = 0x8 | 0x20 | 0x200  # ext_attr, dir_index, sparse_super2
_INCOMPAT = 0x2 | 0x40 | 0x200  # filetype, extent, flex_bg
_RO_COMPAT = 0x1 | 0x2 | 0x8 | 0x20 | 0x40  # sparse_super, large_file, huge_file, dir_nlink, extra_isize


def _ceil(amount: int, unit: int) -> int:
    return -(-amount // unit)


class Reuse(NamedTuple):
    """How an image relates to a base whose files' content it has borrowed and not copied. All in bytes."""

    borrowed: list[tuple[int, int, int]]  # sorted: where each belongs, where it is in the base, and its size
    changed: list[tuple[int, int]]  # start and end. Elsewhere, the base's bytes are also the image's

    def borrowed_within(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """The source, target and size of what has to be copied for the image to be whole there."""
        first = max(bisect_left(self.borrowed, (start,)) - 1, 0)
        for target, source, size in self.borrowed[first : bisect_left(self.borrowed, (end,))]:
            if (length := min(target + size, end) - (at := max(target, start))) > 0:
                yield source + at - target, at, length


class Ext4Writer:
    def __init__(self, blocks: BlockFile, budget: Budget) -> None:
        self._blocks, self._budget = blocks, budget
        self._numbering = Numbering()
        self._metadata: dict[Node, BlockRun] = {}
        self._borrowed: dict[Node, int] = {}  # where its content starts in the base
        self._base_runs: list[BlockRun] = []
        self._tables = 0  # the first block of the inodes, here or in the base

    def start_from(self, base: Ext4Reader) -> None:
        """Take over the blocks and the nodes of an image that `is_own`. The reader is of no use after it."""
        nodes = {base.names.root: None} | {node: None for _, node in walk(base.names.root)}
        for node in nodes:
            self._budget.check()
            start, metadata = base.placement(node)
            if node.size:
                node.start = start
            if metadata.length:
                self._metadata[node] = metadata
        self._numbering = Numbering(nodes)
        if base.file:
            self._blocks.copy_from(base.file, base.tables_start)
        else:
            self._blocks.resize(base.tables_start)
            self._borrowed = {node: node.start for node in nodes if node.size}
            self._base_runs, self._tables = self._runs(nodes), base.tables_start

    def reuse(self, root: Node) -> Reuse:
        """After `finish`."""
        nodes = {root} | {node for _, node in walk(root)}
        borrowed = {node: start for node, start in self._borrowed.items() if node in nodes}
        same = {
            BlockRun(start, _ceil(node.size, BLOCK))
            for node, start in borrowed.items()
            if node.start == start
        }
        changed = [BlockRun(0, FIRST_BLOCK), *{*self._base_runs, *self._runs(nodes)} - same]
        return Reuse(
            sorted((node.start * BLOCK, start * BLOCK, node.size) for node, start in borrowed.items()),
            [
                *((run.start * BLOCK, run.end * BLOCK) for run in changed),
                (self._tables * BLOCK, 2 * MAX_SIZE),
            ],
        )

    def place(self, root: Node) -> tuple[list[Node], dict[Node, Node]]:
        """Give numbers and blocks to what lacks them. Returns all nodes, and the parent of each folder."""
        nodes, parents = self._numbering.assign(root)
        old, self._metadata = self._metadata, {}
        for node in nodes:
            self._budget.check()
            if length := _metadata_length(node):
                start, room = old.get(node, (0, 0))
                self._metadata[node] = BlockRun(
                    start if length <= room else self._blocks.reserve(length), length
                )
        return nodes, parents

    def finish(self, root: Node) -> int:
        """Returns the number of files, folders and links."""
        nodes, parents = self.place(root)
        moved = self._blocks.keep_only(self._runs(nodes))
        table = bytearray(_INODE * max(FIRST_INODE - 1, *(node.number for node in nodes)))
        for node in nodes:
            self._budget.check()
            if node.size:
                node.start = moved.get(node.start, node.start)
            if run := self._metadata.get(node):
                self._metadata[node] = BlockRun(moved.get(run.start, run.start), run.length)
            try:
                inode = self._write_node(node, parents.get(node))
            except ValueError as error:
                path = next((parts for parts, found in walk(root) if found is node), ())
                raise InvalidRequest(f"Cannot put {show(path)} in an image: {error}.") from None
            table[(node.number - 1) * _INODE : node.number * _INODE] = inode
        self._write_tables(table, self._runs(nodes), nodes)
        return len(nodes) - 1

    def _runs(self, nodes: Iterable[Node]) -> list[BlockRun]:
        contents = (BlockRun(node.start, _ceil(node.size, BLOCK)) for node in nodes if node.size)
        return sorted((*contents, *self._metadata.values()))

    def _write_node(self, node: Node, parent: Node | None) -> bytes:
        """Write its metadata, and return its inode."""
        size, start, links, flags, body = node.size, node.start, node.links, 0, None
        place, metadata = self._metadata.get(node, BlockRun(0, 0)), list[bytes]()
        if parent:
            metadata = folders.pack(node, parent)
            size, start = len(metadata) * BLOCK, place.start
            flags = _INDEX_FLAG if len(metadata) > 1 else 0
            links = links if links <= _MAX_LINKS else 1  # 1 stands for "many"
        elif links > _MAX_LINKS:
            raise ValueError(f"it has more than {_MAX_LINKS} hard links")
        elif len(node.target) >= _LONG_LINK:
            size, start, metadata = len(node.target), place.start, [node.target]
        elif node.target:
            size, body = len(node.target), node.target
        elif not stat.S_ISREG(node.mode):
            major, minor = divmod(node.start, 1 << 20)
            old, new = major << 8 | minor, minor & 0xFF | major << 8 | minor >> 8 << 20
            body = struct.pack("<II", *((old, 0) if max(major, minor) < 256 else (0, new)))
        if body is None:
            body, leaves = _extents(start, _ceil(size, BLOCK), place.start + len(metadata))
            metadata += leaves
            flags |= _EXTENTS_FLAG
        attributes, attribute_block = xattrs.pack(node.xattrs) if node.xattrs else b"", 0
        if len(attributes) == BLOCK:
            metadata.append(attributes)
            attributes, attribute_block = b"", place.end - 1
        assert len(metadata) == place.length
        if metadata:
            self._blocks.write(place.start, (block.ljust(BLOCK, b"\0") for block in metadata))
        blocks = _ceil(node.size, BLOCK) + place.length
        seconds, nanoseconds = divmod(node.mtime, 10**9)
        time, fine = seconds & 0xFFFFFFFF, nanoseconds << 2 | (seconds + 2**31) >> 32
        return struct.pack(
            "<HHIIII4xHHII4x60s4xII8xHH4xH2xIIIII8x96s",
            *(node.mode, node.uid & 0xFFFF, size & 0xFFFFFFFF, time, time, time, node.gid & 0xFFFF, links),
            *(blocks * (BLOCK // 512), flags, body, attribute_block, size >> 32),
            *(node.uid >> 16, node.gid >> 16, 32, fine, fine, fine, time, fine, attributes),
        )

    def _write_tables(self, table: bytearray, runs: Iterable[BlockRun], nodes: Sequence[Node]) -> None:
        """The groups' inode tables lie end to end, so their blocks do not depend on the number of groups."""
        inodes, tables = len(table) // _INODE, self._blocks.end
        groups, self._tables = _ceil(inodes, _BITS), min(self._tables, tables)
        while True:
            group_inodes = _ceil(inodes, groups * 16) * 16
            table_blocks = group_inodes * _INODE // BLOCK
            bitmaps = tables + groups * table_blocks
            end = bitmaps + 2 * groups
            if end <= groups * _BITS:
                break
            groups += 1
        group_blocks = max(256, _ceil(end, groups * 8) * 8)
        self._blocks.append([table])
        self._blocks.resize(bitmaps)
        head = BlockRun(0, 1 + _ceil(groups * 32, BLOCK))
        used_blocks = _flags([head, *runs, (tables, end - tables)], groups * group_blocks)
        numbers = ((node.number - 1, 1) for node in nodes)
        used_inodes = _flags([(0, FIRST_INODE - 1), *numbers], groups * group_inodes)
        in_folders = Counter((node.number - 1) // group_inodes for node in nodes if node.children is not None)
        descriptors = b""
        for group in range(groups):
            maps = _bitmap(used_blocks, group, group_blocks), _bitmap(used_inodes, group, group_inodes)
            at = self._blocks.append(bits.to_bytes(BLOCK, "little") for bits in maps)
            free = (_BITS - bits.bit_count() for bits in maps)
            places = at, at + 1, tables + group * table_blocks
            descriptors += struct.pack("<IIIHHH14x", *places, *free, in_folders[group])
        self._blocks.resize(groups * group_blocks)
        free_counts = used_blocks.count(b"0"), used_inodes.count(b"0")
        superblock = _superblock(groups, group_blocks, group_inodes, *free_counts)
        self._blocks.write(0, [bytes(1024), superblock, bytes(2048), descriptors])


def _metadata_length(node: Node) -> int:
    try:
        own = folders.length(node) if node.children is not None else int(len(node.target) >= _LONG_LINK)
        has_attribute_block = bool(node.xattrs) and len(xattrs.pack(node.xattrs)) == BLOCK
    except ValueError:  # it is refused when it is written, unless a later layer deletes it
        return 0
    extents = _ceil(own or _ceil(node.size, BLOCK), _BITS)
    return own + (_ceil(extents, _EXTENTS_IN_BLOCK) if extents > 4 else 0) + has_attribute_block


def _extents(start: int, count: int, first_leaf: int) -> tuple[bytes, list[bytes]]:
    """The inode's map of a run of blocks, and the leaves that it needs."""

    def level(entries: list[bytes], room: int, depth: int) -> bytes:
        return struct.pack("<HHHH4x", 0xF30A, len(entries), room, depth) + b"".join(entries)

    runs = [struct.pack("<IH2xI", at, min(_BITS, count - at), start + at) for at in range(0, count, _BITS)]
    if len(runs) <= 4:
        return level(runs, 4, 0), []
    index, leaves = [], list[bytes]()
    for at in range(0, len(runs), _EXTENTS_IN_BLOCK):
        index.append(struct.pack("<II4x", at * _BITS, first_leaf + len(leaves)))
        leaves.append(level(runs[at : at + _EXTENTS_IN_BLOCK], _EXTENTS_IN_BLOCK, 0))
    return level(index, 4, 1), leaves


def _flags(runs: Iterable[tuple[int, int]], size: int) -> bytearray:
    """A binary digit for each block or inode: 1 in the runs."""
    flags = bytearray(b"0") * size
    for start, length in runs:
        flags[start : start + length] = b"1" * length
    return flags


def _bitmap(flags: bytearray, group: int, size: int) -> int:
    """A group's part of the flags. The rest of the block is set."""
    return int(flags[group * size : (group + 1) * size][::-1], 2) | (1 << _BITS) - (1 << size)


def _superblock(
    groups: int, group_blocks: int, group_inodes: int, free_blocks: int, free_inodes: int
) -> bytes:
    block = bytearray(1024)
    struct.pack_into(
        "<II4xII", block, 0, groups * group_inodes, groups * group_blocks, free_blocks, free_inodes
    )
    struct.pack_into("<5I", block, 0x18, 2, 2, group_blocks, group_blocks, group_inodes)  # 2: 4 KiB
    struct.pack_into("<hHHH", block, 0x36, -1, 0xEF53, 1, 1)  # no mount count, magic, clean, go on at errors
    struct.pack_into("<I4xIH2xIII", block, 0x4C, 1, FIRST_INODE, _INODE, _COMPAT, _INCOMPAT, _RO_COMPAT)
    block[0x68:0x78] = UUID  # fixed, so that equal input gives equal bytes
    block[0xFC] = 1  # half MD4 orders the listing of folders that have no index
    struct.pack_into("<HHI", block, 0x15C, 32, 32, 2)  # extra inode size; names hash as unsigned bytes
    block[0x174] = 4  # 16 groups to a flex group
    return bytes(block)

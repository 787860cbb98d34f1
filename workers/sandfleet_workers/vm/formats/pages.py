"""Layers of a guest's memory. All of this blocks.

A layer is a map with one byte for each page of the guest, 1 where the layer has that page, followed by
those pages in order.
"""

import ctypes
import errno
import os
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sandfleet_workers.vm.formats.sparse import PAGE, write_at
from sandfleet_workers.vm.process.usage import need_room

_BATCH = 256  # pages that are held in memory at once
_HELD = 4096  # pages that a copy keeps until the guest runs again
_SCAN = 1 << 13  # entries of the page table that are read at once
_PRESENT, _SWAPPED, _OF_FILE = 0x80, 0x40, 0x20  # in the top byte of an entry of /proc/PID/pagemap
_IS_PRIVATE = bytes(bool(top & _SWAPPED or top & (_PRESENT | _OF_FILE) == _PRESENT) for top in range(256))
_RUN = re.compile(rb"([^\0])\1{0,%d}" % (_BATCH - 1))
_RUN_OF_ONES = re.compile(rb"\x01\x01{0,%d}" % (_BATCH - 1))  # the literal start makes the search quick

_read_process = ctypes.CDLL(None, use_errno=True).process_vm_readv
_read_process.restype = ctypes.c_ssize_t
_read_process.argtypes = (ctypes.c_int, *(ctypes.c_void_p, ctypes.c_ulong) * 2, ctypes.c_ulong)


def count(mebibytes: int) -> int:
    return (mebibytes << 20) // PAGE


class PageCopier:
    """Makes a layer of the pages that a process has written in private mappings: addresses, with their pages.

    Only `take` needs the process to stand still. It keeps the last pages in memory that is ready
    beforehand, so that a small change costs the pause no write at all.
    """

    def __init__(self, pid: int, mappings: Sequence[tuple[int, int]], target: Path) -> None:
        self._pid, self._mappings, self._target = pid, mappings, target
        self._buffer = array("B", b"\1") * (_HELD * PAGE)  # not zeros, which the kernel would map only later
        self.map, self._held, self._written = bytearray(), 0, 0

    def take(self) -> None:
        maps = {address: self._changed(address, pages) for address, pages in self._mappings}
        self.map, self._held, self._written = bytearray().join(maps.values()), 0, 0
        need_room(self._target.parent, self.map.count(1) * PAGE)
        for ranges in (each for address, changed in maps.items() for each in _batches(changed, address)):
            size = sum(ranges[1::2])
            if self._held + size > len(self._buffer):
                self.write()
            local = array("Q", (self._buffer.buffer_info()[0] + self._held, size))
            vectors = local.buffer_info()[0], 1, ranges.buffer_info()[0], len(ranges) // 2
            if (got := _read_process(self._pid, *vectors, 0)) != size:
                code = ctypes.get_errno() if got < 0 else errno.EIO
                raise OSError(code, f"the VMM's memory cannot be read ({os.strerror(code)})")
            self._held += size

    def write(self) -> None:
        if not self._written:
            self._target.unlink(missing_ok=True)
        with open(self._target, "ab") as file:
            file.write(b"" if self._written else self.map)
            file.write(memoryview(self._buffer)[: self._held])
            self._held, self._written = 0, file.tell()

    def _changed(self, address: int, pages: int) -> bytearray:
        changed, start = bytearray(), address // PAGE
        with open(f"/proc/{self._pid}/pagemap", "rb", buffering=0) as table:
            for first in range(0, pages, _SCAN):
                entries = _read(table.fileno(), 8 * min(_SCAN, pages - first), 8 * (start + first))
                changed += entries[7::8].translate(_IS_PRIVATE)
        return changed


def extract(memory: Path, start: Path | None, changed: bytearray, target: Path) -> None:
    """Make a layer of the pages in which a plain file of memory differs from `start`, or from zeros.

    It also gets the pages that are marked in `changed`, and the new ones are marked there. Otherwise a page
    that has changed back would be left to an older layer.
    """

    def differing() -> Iterator[tuple[int, bytes]]:
        for first in range(0, len(changed), _BATCH):
            size = min(_BATCH, len(changed) - first) * PAGE
            now = _read(new.fileno(), size, first * PAGE)
            then = _read(old.fileno(), size, first * PAGE)
            if now != then or changed.count(1, first, first + _BATCH):
                for page, data in _singly([(first, now)]):
                    if changed[page] or not then.startswith(data, (page - first) * PAGE):
                        changed[page] = 1
                        yield page, data

    with open(memory, "rb") as new, open(start or "/dev/zero", "rb") as old:
        _write(differing(), len(changed), target)


def apply(layers: Sequence[Path], pages: int, memory: Path) -> None:
    """Write the layers, oldest first, into a plain file of the guest's memory."""
    with _stack(layers, pages) as stack, open(memory, "r+b", buffering=0) as file:
        for page, data in stack.read(0, pages):
            write_at(file.fileno(), data, page * PAGE)


def merge(layers: Sequence[Path], pages: int, target: Path) -> None:
    with _stack(layers, pages) as stack:
        _write(stack.read(0, pages), pages, target)


def subtract(layer: Path, older: Sequence[Path], pages: int, target: Path) -> None:
    """Make a layer of those pages that the older layers do not already show."""

    def changed() -> Iterator[tuple[int, bytes]]:
        for first, data in new.read(0, pages):
            known = dict(_singly(old.read(first, first + len(data) // PAGE)))
            yield from (entry for entry in _singly([(first, data)]) if known.get(entry[0]) != entry[1])

    with _stack([layer], pages) as new, _stack(older, pages) as old:
        _write(changed(), pages, target)


class _Layer:
    """Is read from front to back."""

    def __init__(self, descriptor: int, pages: int) -> None:
        self.map = _read(descriptor, pages, 0)
        self._descriptor = descriptor
        self._page, self._offset = 0, pages

    def read(self, start: int, end: int) -> bytes:
        self._offset += PAGE * self.map.count(1, self._page, start)
        self._page = start
        return _read(self._descriptor, (end - start) * PAGE, self._offset)


class _Stack:
    def __init__(self, layers: Sequence[_Layer], pages: int) -> None:
        self._layers = layers
        self._newest = bytearray(pages)  # for each page, the number of the last layer that has it
        for number, layer in enumerate(layers, 1):
            for run in _RUN_OF_ONES.finditer(layer.map):
                self._newest[run.start() : run.end()] = bytes([number]) * len(run[0])

    def read(self, start: int, end: int) -> Iterator[tuple[int, bytes]]:
        """Yield the first page and the bytes of each run of pages that any layer has."""
        for run in _RUN.finditer(self._newest, start, end):
            yield run.start(), self._layers[run[1][0] - 1].read(*run.span())


@contextmanager
def _stack(paths: Sequence[Path], pages: int) -> Iterator[_Stack]:
    with ExitStack() as files:
        yield _Stack([_Layer(files.enter_context(open(path, "rb")).fileno(), pages) for path in paths], pages)


def _write(runs: Iterable[tuple[int, bytes]], pages: int, target: Path) -> None:
    present = bytearray(pages)
    with open(target, "xb", buffering=_BATCH * PAGE) as file:
        file.seek(pages)
        for first, data in runs:
            length = len(data) // PAGE
            present[first : first + length] = b"\1" * length
            file.write(data)
        file.seek(0)
        file.write(present)


def _singly(runs: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
    for first, data in runs:
        for at in range(0, len(data), PAGE):
            yield first + at // PAGE, data[at : at + PAGE]


def _batches(changed: bytearray, address: int) -> Iterator["array[int]"]:
    """Addresses and lengths by turns, as in an array of iovec, for fewer than two batches of pages."""
    ranges, pages = array("Q"), 0
    for run in _RUN_OF_ONES.finditer(changed):
        start, end = run.span()
        ranges.extend((address + start * PAGE, (end - start) * PAGE))
        pages += end - start
        if pages >= _BATCH:
            yield ranges
            ranges, pages = array("Q"), 0
    if ranges:
        yield ranges


def _read(descriptor: int, size: int, offset: int) -> bytes:
    if len(data := os.pread(descriptor, size, offset)) != size:
        raise OSError(errno.EIO, "the guest's memory ends too early")
    return data

"""Copies the pages that a process has written in its private mappings, as layers. All of this blocks."""

import ctypes
import errno
import os
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path

from sandfleet_workers.vm.formats.pages import BATCH, RUN_OF_ONES
from sandfleet_workers.vm.formats.sparse import PAGE
from sandfleet_workers.vm.process.usage import need_room

MemoryRange = tuple[int, int]
"""An address, and a number of pages."""

_HELD = 4096  # pages that a copy keeps until the guest runs again
_SCAN = 1 << 13  # entries of the page table that are read at once
_PRESENT, _SWAPPED, _OF_FILE = 0x80, 0x40, 0x20  # in the top byte of an entry of /proc/PID/pagemap
_IS_PRIVATE = bytes(bool(top & _SWAPPED or top & (_PRESENT | _OF_FILE) == _PRESENT) for top in range(256))

_read_process = ctypes.CDLL(None, use_errno=True).process_vm_readv
_read_process.restype = ctypes.c_ssize_t
_read_process.argtypes = (ctypes.c_int, *(ctypes.c_void_p, ctypes.c_ulong) * 2, ctypes.c_ulong)


def private_pages(pid: int, mappings: Sequence[MemoryRange]) -> bytearray:
    """A layer's map of all that the process has ever written there."""
    changed = bytearray()
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as table:
        for address, pages in mappings:
            for first in range(0, pages, _SCAN):
                size = 8 * min(_SCAN, pages - first)
                if len(entries := os.pread(table.fileno(), size, 8 * (address // PAGE + first))) != size:
                    raise OSError(errno.EIO, "the guest's memory ends too early")
                changed += entries[7::8].translate(_IS_PRIVATE)
    return changed


class PageCopier:
    """It keeps the last pages in memory that is ready beforehand, so a small layer costs a pause no write."""

    def __init__(self, pid: int, mappings: Sequence[MemoryRange]) -> None:
        self._pid, self._mappings = pid, mappings
        self._buffer = array("B", b"\1") * (_HELD * PAGE)  # not zeros, which the kernel would map only later
        self._target: Path | None = None
        self._unwritten_map, self._held = b"", 0

    def take(self, wanted: bytearray, target: Path) -> None:
        """Copy the pages of this map. `target` is a whole layer after `finish`, or the next `take`."""
        self.finish()
        need_room(target.parent, wanted.count(1) * PAGE)
        target.unlink(missing_ok=True)
        self._target, self._unwritten_map = target, bytes(wanted)
        for ranges in self._batches(wanted):
            size = sum(ranges[1::2])
            if self._held + size > len(self._buffer):
                self._write(target)
            local = array("Q", (self._buffer.buffer_info()[0] + self._held, size))
            vectors = local.buffer_info()[0], 1, ranges.buffer_info()[0], len(ranges) // 2
            if (got := _read_process(self._pid, *vectors, 0)) != size:
                code = ctypes.get_errno() if got < 0 else errno.EIO
                raise OSError(code, f"the VMM's memory cannot be read ({os.strerror(code)})")
            self._held += size

    def finish(self) -> None:
        target, self._target = self._target, None
        if target:
            self._write(target)

    def _write(self, target: Path) -> None:
        with open(target, "ab") as file:
            file.write(self._unwritten_map)
            file.write(memoryview(self._buffer)[: self._held])
        self._unwritten_map, self._held = b"", 0

    def _batches(self, wanted: bytearray) -> Iterator["array[int]"]:
        """Addresses and lengths by turns, as in an array of iovec, for fewer than two batches of pages."""
        ranges, held, first = array("Q"), 0, 0
        for address, pages in self._mappings:
            for run in RUN_OF_ONES.finditer(wanted, first, first + pages):
                start, end = run.span()
                ranges.extend((address + (start - first) * PAGE, (end - start) * PAGE))
                held += end - start
                if held >= BATCH:
                    yield ranges
                    ranges, held = array("Q"), 0
            first += pages
        if ranges:
            yield ranges

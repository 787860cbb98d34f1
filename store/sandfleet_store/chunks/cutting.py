"""Cuts a file into chunks where its content says, so that bytes that move by whole blocks keep their chunks.

Disks, file systems and memory all align their data to blocks. So only the starts of blocks are tried, which
is many times quicker than a rolling hash.
"""

import errno
import os
import zlib
from collections.abc import Iterator

BLOCK = 4096
LARGEST = 256 * BLOCK

_SMALLEST = 32 * BLOCK
_ONE_IN = 128  # blocks, begins a chunk. With the bounds, the mean is about 512 KiB
_SAMPLE = 256  # bytes at the start of a block decide
_GAP = bytes(64 * BLOCK)  # fewer zeros stay in their chunk, or a file could have a chunk for every two blocks
_ZERO_BLOCK = bytes(BLOCK)
_OF_ZEROS = zlib.crc32(bytes(_SAMPLE))
_WINDOW = 8 * LARGEST


def cut(descriptor: int, offset: int = 0, end: int | None = None) -> Iterator[tuple[int, memoryview]]:
    """Yield the offset and bytes of each chunk. What lies between them is zeros, in a hole or not. Blocks."""
    size = os.fstat(descriptor).st_size if end is None else end
    while (offset := _next_data(descriptor, offset, size)) < size:
        if not (window := os.pread(descriptor, min(_WINDOW, size - offset), offset)):
            raise OSError(errno.EIO, "the file has shrunk")
        at, last = 0, len(window) if offset + len(window) == size else len(window) - LARGEST - len(_GAP)
        while at < max(last, 1):
            if window.startswith(_ZERO_BLOCK, at):
                at += BLOCK
                continue
            stop = _end_of_chunk(window, at)
            yield offset + at, memoryview(window)[at:stop]
            at = stop
        offset += at


def _end_of_chunk(window: bytes, start: int) -> int:
    end = min(start + LARGEST, len(window))
    for at in range(start + BLOCK, end, BLOCK):
        if (sample := zlib.crc32(window[at : at + _SAMPLE])) == _OF_ZEROS:
            if window.startswith(_GAP, at):
                return at
        elif not sample % _ONE_IN and at - start >= _SMALLEST and not window.startswith(_ZERO_BLOCK, at):
            return at
    return end


def _next_data(descriptor: int, offset: int, size: int) -> int:
    """The last block counts as data if it is not a whole one, wherever the file system has put holes."""
    try:
        found = os.lseek(descriptor, offset, os.SEEK_DATA)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        found = size
    return max(found - found % BLOCK, offset)

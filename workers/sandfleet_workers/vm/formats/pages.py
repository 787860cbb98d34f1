"""Layers of a guest's memory. All of this blocks.

A layer is a map with one byte for each page of the guest, 1 where the layer has that page, followed by
those pages in order.
"""

import errno
import os
import re
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path

from sandfleet_workers.vm.formats.sparse import PAGE, write_at

BATCH = 256  # pages that are held in memory at once
RUN_OF_ONES = re.compile(rb"\x01\x01{0,%d}" % (BATCH - 1))  # the literal start makes the search quick

_RUN = re.compile(rb"([^\0])\1{0,%d}" % (BATCH - 1))


def count(mebibytes: int) -> int:
    return (mebibytes << 20) // PAGE


class Scatterer:
    """Writes any bytes of a layer to their places in a plain file of memory. Any thread may use it."""

    def __init__(self, layer_map: bytes | bytearray, memory: int) -> None:
        self._memory = memory
        self._places = array("Q", (run.start() * PAGE for run in RUN_OF_ONES.finditer(layer_map)))
        sizes = (len(run[0]) * PAGE for run in RUN_OF_ONES.finditer(layer_map))
        self._offsets = array("Q", accumulate(sizes, initial=len(layer_map)))

    def write(self, data: bytes, offset: int) -> None:
        end = offset + len(data)
        for run in range(max(bisect_right(self._offsets, offset) - 1, 0), len(self._places)):
            start, stop = max(self._offsets[run], offset), min(self._offsets[run + 1], end)
            if start >= end:
                return
            piece = memoryview(data)[start - offset : stop - offset]
            write_at(self._memory, piece, self._places[run] + start - self._offsets[run])

    def write_zeros(self, spans: Iterable[range]) -> None:
        for span in spans:
            for offset in span[:: BATCH * PAGE]:
                self.write(bytes(min(BATCH * PAGE, span.stop - offset)), offset)


def extract(memory: Path, start: Path | None, changed: bytearray, target: Path) -> None:
    """Make a layer of the pages in which a plain file of memory differs from `start`, or from zeros.

    It also gets the pages that are marked in `changed`, and the new ones are marked there. Otherwise a page
    that has changed back would be left to an older layer.
    """

    def differing() -> Iterator[tuple[int, bytes]]:
        for first in range(0, len(changed), BATCH):
            size = min(BATCH, len(changed) - first) * PAGE
            now = _read(new.fileno(), size, first * PAGE)
            then = _read(old.fileno(), size, first * PAGE)
            if now != then or changed.count(1, first, first + BATCH):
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


def subtract(layer: Path, start: Path | None, older: Sequence[Path], pages: int, target: Path) -> None:
    """Make a layer of those pages that the older layers, over the plain file `start`, do not already show."""

    def changed() -> Iterator[tuple[int, bytes]]:
        for first, data in new.read(0, pages):
            plain = [(first, _read(file.fileno(), len(data), first * PAGE))] if file else []
            known = dict(_singly([*plain, *old.read(first, first + len(data) // PAGE)]))
            yield from (entry for entry in _singly([(first, data)]) if known.get(entry[0]) != entry[1])

    with ExitStack() as files, _stack([layer], pages) as new, _stack(older, pages) as old:
        file = files.enter_context(open(start, "rb")) if start else None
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
            for run in RUN_OF_ONES.finditer(layer.map):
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
    with open(target, "xb", buffering=BATCH * PAGE) as file:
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


def _read(descriptor: int, size: int, offset: int) -> bytes:
    if len(data := os.pread(descriptor, size, offset)) != size:
        raise OSError(errno.EIO, "the guest's memory ends too early")
    return data

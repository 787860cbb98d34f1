"""Checks the layers of a disk, and reads and writes them for a VMM that has only raw disks. Blocks.

They are qcow2 files as QEMU makes them for Sandfleet, so that a snapshot's disk opens under either VMM:
version 3, clusters of 64 KiB, and no backing file, compression or other feature.
"""

import contextlib
import errno
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

CLUSTER = 1 << 16

_MAGIC, _VERSION, _CLUSTER_BITS, _REFCOUNT_ORDER = b"QFI\xfb", 3, 16, 4
# Magic, version, the backing file's name, cluster bits, size, encryption, the first-level table's entries and
# place, the refcount table's place and clusters, required features, refcount order, the header's length.
_HEADER = struct.Struct(">4sIQ4xIQIIQQI12xQ16xII")
HEADER_SIZE = _HEADER.size
_ENTRIES = CLUSTER // 8  # of a second-level table
_COUNTS = CLUSTER // 2  # of a refcount block
_ZEROS, _COMPRESSED, _SOLE_USE = 1, 1 << 62, 1 << 63
_PLACE = (1 << 56) - 512
_NOT_PLAIN = "it is not a plain qcow2 file that stands alone"


def flaw(header: bytes) -> str | None:
    """Why no VMM must be given a layer that begins so. A feature would let it name a file for its data."""
    if len(header) >= _HEADER.size:
        magic, version, backing, *_, features, _, _ = _HEADER.unpack_from(header)
        if (magic, version, backing, features) == (_MAGIC, _VERSION, 0, 0):
            return None
    return _NOT_PLAIN


def read_map(descriptor: int, size: int) -> dict[int, int]:
    """Where the file has each cluster that it holds of a disk of `size` bytes. 0 stands for zeros."""
    length, clusters = os.fstat(descriptor).st_size, _units(size, CLUSTER)
    header = _HEADER.unpack(_read(descriptor, 0, _HEADER.size))
    magic, version, backing, bits, _, encryption, entries, place, _, _, features, _, _ = header
    if (magic, version, backing, bits, encryption, features) != (_MAGIC, _VERSION, 0, _CLUSTER_BITS, 0, 0):
        raise _flaw(_NOT_PLAIN)
    found: dict[int, int] = {}
    for number, table in _table(descriptor, place, min(entries, _units(clusters, _ENTRIES))):
        first = number * _ENTRIES
        count = min(_ENTRIES, clusters - first) if table & _PLACE else 0
        for index, entry in _table(descriptor, table & _PLACE, count):
            if entry & _COMPRESSED:
                raise _flaw("it has a compressed cluster")
            if entry & _ZEROS:
                found[first + index] = 0
            elif entry & _PLACE:
                found[first + index] = entry & _PLACE
    if max(found.values(), default=0) >= length:
        raise _flaw("it is cut short")
    return found


def write(clusters: Iterable[tuple[int, bytes]], size: int, target: Path) -> None:
    """Make a layer of these whole clusters, given with their numbers."""
    tables: dict[int, bytearray] = {}
    first_level = bytearray(8 * _units(size, CLUSTER * _ENTRIES))
    with open(target, "xb") as file:

        def append(data: bytes | bytearray) -> int:
            place = file.tell()
            file.write(data)
            file.write(bytes(-len(data) % CLUSTER))
            return place

        append(bytes(CLUSTER))
        for number, data in clusters:
            if (key := number // _ENTRIES) not in tables:
                tables[key] = bytearray(CLUSTER)
            struct.pack_into(">Q", tables[key], 8 * (number % _ENTRIES), append(data) | _SOLE_USE)
        for key, table in tables.items():
            struct.pack_into(">Q", first_level, 8 * key, append(table) | _SOLE_USE)
        first_place = append(first_level)
        # Every cluster is used once, those of the counts themselves included.
        used, blocks = file.tell() // CLUSTER, 1
        while (total := used + blocks + _units(8 * blocks, CLUSTER)) > blocks * _COUNTS:
            blocks += 1
        places = [append(b"\0\1" * min(_COUNTS, total - block * _COUNTS)) for block in range(blocks)]
        counts = append(struct.pack(f">{blocks}Q", *places)), _units(8 * blocks, CLUSTER)
        layout = (_CLUSTER_BITS, size, 0, len(first_level) // 8, first_place, *counts)
        file.seek(0)
        file.write(_HEADER.pack(_MAGIC, _VERSION, 0, *layout, 0, _REFCOUNT_ORDER, _HEADER.size))


class Layers:
    """What several layers show together. `places` has the numbers of the clusters that any of them holds."""

    def __init__(self, oldest_first: Sequence[int], size: int) -> None:
        self.places = {
            number: (descriptor, place)
            for descriptor in oldest_first
            for number, place in read_map(descriptor, size).items()
        }

    def read(self, number: int) -> bytes:
        descriptor, place = self.places[number]
        return (os.pread(descriptor, CLUSTER, place) if place else b"").ljust(CLUSTER, b"\0")

    def clusters(self) -> Iterator[tuple[int, bytes]]:
        return ((number, self.read(number)) for number in sorted(self.places))


@contextlib.contextmanager
def open_layers(oldest_first: Iterable[Path], size: int) -> Iterator[Layers]:
    with contextlib.ExitStack() as stack:
        yield Layers([stack.enter_context(open(path, "rb")).fileno() for path in oldest_first], size)


def _table(descriptor: int, place: int, count: int) -> Iterator[tuple[int, int]]:
    return enumerate(struct.unpack(f">{count}Q", _read(descriptor, place, 8 * count)))


def _read(descriptor: int, place: int, size: int) -> bytes:
    if place > _PLACE or len(data := os.pread(descriptor, size, place)) != size:
        raise _flaw("it is cut short")
    return data


def _units(size: int, unit: int) -> int:
    return -(-size // unit)


def _flaw(cause: str) -> OSError:
    return OSError(errno.EINVAL, f"a layer of the disk is damaged: {cause}")

"""Which chunks a file consists of, and the packs that hold them."""

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

_MAGIC = b"SFLIST01"
_HEADER = struct.Struct("<8sQI")  # the file's size, and the number of packs
_PACK = struct.Struct("<16sB?")
_CHUNK = struct.Struct("<QI32sIB")


class Pack(NamedTuple):
    name: str
    slots: int  # how many chunks it holds
    shared: bool  # it is the fleet's, and not a tenant's


class Piece(NamedTuple):
    """A chunk as it is in a file."""

    offset: int
    size: int
    digest: bytes  # SHA-256


class Chunk(NamedTuple):
    offset: int
    size: int
    digest: bytes
    pack: Pack
    slot: int


class ChunkList:
    """By offset. It stays in its stored form, which takes 49 bytes for a chunk."""

    def __init__(self, stored: bytes) -> None:
        """Raises ValueError for what is no list."""
        if len(stored) < _HEADER.size or not stored.startswith(_MAGIC):
            raise ValueError("its header is wrong")
        self.stored = stored
        self.size: int = _HEADER.unpack_from(stored)[1]
        self._first: int = _HEADER.size + _HEADER.unpack_from(stored)[2] * _PACK.size
        packs = _PACK.iter_unpack(stored[_HEADER.size : self._first])
        self.packs = [Pack(name.hex(), slots, shared) for name, slots, shared in packs]

    @classmethod
    def of(cls, size: int, pieces: Sequence[Piece], places: Mapping[bytes, tuple[Pack, int]]) -> Self:
        """`places` has the pack and slot for each digest."""
        packs = dict.fromkeys(places[piece.digest][0] for piece in pieces)
        numbers = {pack: number for number, pack in enumerate(packs)}
        stored = bytearray(_HEADER.pack(_MAGIC, size, len(packs)))
        for name, slots, shared in packs:
            stored += _PACK.pack(bytes.fromhex(name), slots, shared)
        for piece in pieces:
            pack, slot = places[piece.digest]
            stored += _CHUNK.pack(*piece, numbers[pack], slot)
        return cls(bytes(stored))

    def __len__(self) -> int:
        return (len(self.stored) - self._first) // _CHUNK.size

    def __getitem__(self, number: int) -> Chunk:
        offset, size, digest, pack, slot = self._fields(number)
        return Chunk(offset, size, digest, self.packs[pack], slot)

    @property
    def data_size(self) -> int:
        """Without its holes."""
        return sum(fields[1] for fields in _CHUNK.iter_unpack(self.stored[self._first :]))

    def gaps(self) -> Iterator[range]:
        """The bytes that are zeros, as no chunk has them."""
        end = 0
        for offset, size, *_ in (*_CHUNK.iter_unpack(self.stored[self._first :]), (self.size, 0)):
            if offset > end:
                yield range(end, offset)
            end = offset + size

    def overlapping(self, start: int, end: int) -> range:
        """The numbers of the chunks that have any of these bytes."""
        numbers = range(len(self))
        first = bisect_right(numbers, start, key=lambda number: sum(self._fields(number)[:2]))
        return range(first, bisect_left(numbers, end, first, key=lambda number: self._fields(number)[0]))

    def by_pack(self, numbers: Iterable[int]) -> list[list[int]]:
        """In groups that one pack holds, in the order of each group's first."""
        groups: dict[int, list[int]] = {}
        for number in numbers:
            groups.setdefault(self._fields(number)[3], []).append(number)
        return list(groups.values())

    def _fields(self, number: int) -> tuple[int, int, bytes, int, int]:
        return _CHUNK.unpack_from(self.stored, self._first + number * _CHUNK.size)

"""A pack is one object with several chunks. Each is compressed and encrypted alone, so it can be read alone.

It starts as a part does: magic, the key's generation and a salt. Then come the stored length of each slot,
and the slots. Each of those is encrypted with AES-GCM, with its number as the nonce. All of this blocks.
"""

import hashlib
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path

import zstandard
from cryptography.exceptions import InvalidTag

from ..secrets import cipher
from ..secrets.keys import Keyring
from .chunk_list import Chunk, Piece
from .cutting import LARGEST

SLOTS = 16
MAGIC = b"SFPACK01"

_LENGTHS, _TAG = struct.Struct(f"<{SLOTS}I"), 16
HEAD_SIZE = cipher.HEADER_SIZE + _LENGTHS.size + _TAG
_FEWEST, _ONE_IN = 4, 8
_LEVEL = 1  # a freeze waits for this, and higher levels gain little on memory


def group(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Digests decide where a pack ends, so workers that store the same chunks at once make the same packs."""
    pack: list[Piece] = []
    for piece in pieces:
        pack.append(piece)
        if len(pack) == SLOTS or (len(pack) >= _FEWEST and not piece.digest[0] % _ONE_IN):
            yield pack
            pack = []
    if pack:
        yield pack


def write(chunks: Iterable[bytes], keyring: Keyring, name: str) -> bytes:
    return _encrypt(map(zstandard.ZstdCompressor(_LEVEL).compress, chunks), keyring, name)


def encrypt_again(source: Path, target: Path, keyring: Keyring, name: str) -> None:
    """With the newest key. Raises ValueError for a source that was changed."""
    stored = memoryview(source.read_bytes())
    head = PackHead(stored, keyring, name)
    slots = (head.decrypt(slot, stored[slice(*head.span(slot, slot))]) for slot in range(head.slots))
    target.write_bytes(_encrypt(slots, keyring, name))


def _encrypt(compressed: Iterable[bytes], keyring: Keyring, name: str) -> bytes:
    header, key = cipher.begin(MAGIC, keyring, name)
    slots = [key.encrypt(_nonce(slot), data, None) for slot, data in enumerate(compressed)]
    lengths = _LENGTHS.pack(*map(len, slots), *[0] * (SLOTS - len(slots)))
    return b"".join([header, key.encrypt(_nonce(SLOTS), lengths, None), *slots])


class PackHead:
    """What it takes to read any slot of one object. Raises ValueError for bytes that are damaged."""

    def __init__(self, start: bytes | memoryview, keyring: Keyring, name: str) -> None:
        self._key = cipher.key_of(bytes(start[: cipher.HEADER_SIZE]), MAGIC, keyring, name)
        lengths = _LENGTHS.unpack(self.decrypt(SLOTS, start[cipher.HEADER_SIZE : HEAD_SIZE]))
        self.slots = SLOTS - lengths.count(0)
        self._starts: Sequence[int] = tuple(accumulate(lengths, initial=HEAD_SIZE))

    def span(self, first: int, last: int) -> tuple[int, int]:
        """Where these slots and those between them begin and end."""
        return self._starts[first], self._starts[last + 1]

    def decrypt(self, slot: int, stored: bytes | memoryview) -> bytes:
        try:
            return self._key.decrypt(_nonce(slot), stored, None)
        except InvalidTag:
            raise ValueError("it does not decrypt") from None

    def expand(self, chunk: Chunk, stored: memoryview, offset: int) -> bytes:
        """`stored` is a part of the object, from `offset` on."""
        start, end = self.span(chunk.slot, chunk.slot)
        try:
            data = zstandard.decompress(
                self.decrypt(chunk.slot, stored[start - offset : end - offset]), LARGEST
            )
        except zstandard.ZstdError:
            raise ValueError("it does not decompress") from None
        if hashlib.sha256(data).digest() != chunk.digest:
            raise ValueError("its bytes do not match its hash")
        return data


def _nonce(number: int) -> bytes:
    return number.to_bytes(12)

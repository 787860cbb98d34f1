"""Estimates how much of an image or a snapshot a worker has, at a cost that grows with neither.

A worker reports a sketch of its cache: a table with one byte of each name, in the slot that the name gives.
A later name overwrites an earlier one, so the sketch of a very large cache forgets, and never claims to
have everything. A snapshot's record has a sample of its names, which `snapshots/publish` takes.
Names are keyed hashes, so one tenant's content never matches another's but by chance.
"""

import base64
import zlib
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

SLOTS = 16384
_DIGITS = 6  # of a name, which are all that a sample has


class _Entry(NamedTuple):
    slot: int
    value: int  # never 0, which is an empty slot


def _entry(name: str) -> _Entry:
    rest, slot = divmod(int(name[:_DIGITS], 16), SLOTS)
    return _Entry(slot, rest % 255 + 1)


def encode_sketch(names: Iterable[str]) -> str:
    """Of the records of parts and packs, the most important last."""
    table = bytearray(SLOTS)
    for slot, value in map(_entry, names):
        table[slot] = value
    return base64.b64encode(zlib.compress(table)).decode()


def decode_sketch(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


def matches(sample: str, sketch: bytes) -> int:
    """How many of a sample's points are on the worker: all those of a part that is whole there."""
    found = 0
    for part, points in _parse(sample):
        if sketch[part.slot] == part.value:
            found += len(points)
        else:
            found += len([slot for slot, value in points if sketch[slot] == value])
    return found


@lru_cache(1024)
def _parse(sample: str) -> list[tuple[_Entry, list[_Entry]]]:
    """Each word is a part's name, and then those of its packs that were picked."""
    words = (
        [_entry(word[at : at + _DIGITS]) for at in range(0, len(word), _DIGITS)] for word in sample.split()
    )
    return [(part, points) for part, *points in words]

"""A stored segment: rows of one tenant and day, behind a summary of that day up to and with them.

It is lines of JSON in gzip: the summary, the rows' numbers in columns, and a line of keys for each grouping.
With the summary most reports read one object for each day, and the others parse only the keys that they need.
"""

import gzip
import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from typing import NamedTuple, Self

from sandfleet.errors import HostError
from sandfleet.models.usage import LABEL

from ..ledger.accounts.amounts import Amounts
from ..ledger.accounts.meters import HourRow

FORMAT = 1
_MOST_GROUPINGS = 128
_SUMMARY_BYTES = 512 << 10

Groups = dict[str, Sequence[int]]  # amounts by key


def date_of(day: int) -> str:
    return (date(1970, 1, 1) + timedelta(day)).isoformat()


def keys_of(row: HourRow) -> Iterator[tuple[str, str]]:
    """Each grouping by template or label in which the row has a key, with that key."""
    if row.template:
        yield "template", row.template.partition("@")[0]
    for name, value in row.labels.items():
        yield LABEL + name, value


class Table(NamedTuple):
    """Some rows, with their keys in one grouping."""

    hours: Sequence[int]
    amounts: Sequence[Sequence[int]]
    keyed: Sequence[int] = ()  # the places of the rows that have a key
    keys: Sequence[str] = ()

    @classmethod
    def of(cls, rows: Sequence[HourRow], by: str) -> Self:
        return cls([row.hour for row in rows], [row.amounts for row in rows], *_key_columns(rows).get(by, ()))


def _key_columns(rows: Iterable[HourRow]) -> dict[str, tuple[list[int], list[str]]]:
    columns: dict[str, tuple[list[int], list[str]]] = defaultdict(lambda: ([], []))
    for place, row in enumerate(rows):
        for by, key in keys_of(row):
            columns[by][0].append(place)
            columns[by][1].append(key)
    return columns


def add_to(groups: Groups, key: str, amounts: Sequence[int]) -> None:
    groups[key] = Amounts.total((groups[key], amounts)) if key in groups else amounts


@dataclass
class DaySummary:
    """Of bounded size: it gives up the groupings with the most keys, for which a report reads the rows."""

    groupings: dict[str, Groups | None] = field(default_factory=dict)  # None for one that was given up
    names_all: bool = True  # no row has a key in any other grouping

    def groups(self, by: str) -> Groups | None:
        """None if only the rows can tell."""
        return self.groupings.get(by, {} if self.names_all else None)

    def add(self, rows: Iterable[HourRow]) -> None:
        for row in rows:
            for by, key in keys_of(row):
                if by not in self.groupings:
                    self.names_all &= len(self.groupings) < _MOST_GROUPINGS
                    if self.names_all:
                        self.groupings[by] = {}
                if (groups := self.groupings.get(by)) is not None:
                    add_to(groups, key, row.amounts)
        room = _SUMMARY_BYTES
        for size, by in sorted((len(json.dumps(groups)), by) for by, groups in self.groupings.items()):
            if (room := room - size) < 0:
                self.groupings[by] = None


def _line(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


@dataclass(frozen=True)
class Segment:
    summary: DaySummary
    _numbers: bytes
    _keys: Sequence[bytes]

    @staticmethod
    def encode(summary: DaySummary, rows: Sequence[HourRow]) -> bytes:
        numbers = list(zip(*((row.hour, *row.amounts) for row in rows), strict=True))
        keys = ([by, *columns] for by, columns in _key_columns(rows).items())
        lines = map(_line, ({"format": FORMAT, **vars(summary)}, numbers, *keys))
        return gzip.compress(b"\n".join(lines), compresslevel=6, mtime=0)

    @classmethod
    def decode(cls, data: bytes, name: str) -> Self:
        try:
            first, *rest = gzip.decompress(data).split(b"\n")
            head = json.loads(first)
        except (OSError, EOFError, ValueError, zlib.error):
            raise SegmentLost(name, "damaged") from None
        if head["format"] > FORMAT:
            raise HostError(f"{name} was stored by a newer version of Sandfleet; upgrade this server")
        return cls(DaySummary(head["groupings"], head["names_all"]), rest[0], rest[1:])

    def table(self, by: str) -> Table:
        hours, *amounts = json.loads(self._numbers)
        start = b"[" + _line(by)
        keys = next((json.loads(line)[1:] for line in self._keys if line.startswith(start)), ())
        return Table(hours, list(zip(*amounts, strict=True)), *keys)


class SegmentLost(HostError):
    def __init__(self, name: str, how: str) -> None:
        super().__init__(
            f"the usage in {name} is {how} in the object store; put it back from a copy, or leave its day out"
        )

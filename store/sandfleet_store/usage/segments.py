"""A stored segment: rows of one tenant and day, behind a summary of that day up to and with them.

It is two lines of JSON in gzip. With the summary, most reports read one object for each day.
"""

import gzip
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from typing import Self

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


def key_of(row: HourRow, by: str) -> str | None:
    if by == "template":
        return row.template and row.template.partition("@")[0]
    return row.labels.get(by.removeprefix(LABEL))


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


@dataclass(frozen=True)
class Segment:
    summary: DaySummary
    _rows: bytes

    @staticmethod
    def encode(summary: DaySummary, rows: Sequence[HourRow]) -> bytes:
        lines = (
            json.dumps(each, separators=(",", ":")) for each in ({"format": FORMAT, **vars(summary)}, rows)
        )
        return gzip.compress("\n".join(lines).encode(), compresslevel=6, mtime=0)

    @classmethod
    def decode(cls, data: bytes, name: str) -> Self:
        try:
            first, _, rows = gzip.decompress(data).partition(b"\n")
            head = json.loads(first)
        except (OSError, EOFError, ValueError, zlib.error):
            raise SegmentLost(name, "damaged") from None
        if head["format"] > FORMAT:
            raise HostError(f"{name} was stored by a newer version of Sandfleet; upgrade this server")
        return cls(DaySummary(head["groupings"], head["names_all"]), rows)

    def rows(self) -> list[HourRow]:
        return list(map(HourRow._make, json.loads(self._rows)))


class SegmentLost(HostError):
    def __init__(self, name: str, how: str) -> None:
        super().__init__(
            f"the usage in {name} is {how} in the object store; put it back from a copy, or leave its day out"
        )

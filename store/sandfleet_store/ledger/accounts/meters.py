"""Usage in Redis: the meters of runs, the rows that are not stored yet, and the list of those that are."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from ..backups.holds import Backups
from ..connection import LedgerSection, decoded, key, ms
from .amounts import Amounts, JobUsage


class HourRow(NamedTuple):
    hour: int  # since 1970
    template: str | None  # None for the bytes that the tenant keeps
    labels: Mapping[str, str]
    amounts: Sequence[int]


class StoredDay(NamedTuple):
    """The segments of one tenant and day that are in the object store, oldest first, and their sum."""

    total: Amounts = Amounts()
    segments: Sequence[str] = ()

    @classmethod
    def parse(cls, text: str) -> Self:
        total, _, segments = text.partition("|")
        return cls(Amounts.parse(total), segments.split())

    @property
    def text(self) -> str:
        return f"{self.total.text}|{' '.join(self.segments)}" if self.segments else ""


def day_of(segment: str) -> int:
    """Since 1970."""
    return int(segment.partition("-")[0])


class Meters(LedgerSection):
    async def report(self, job: str, token: str, so_far: JobUsage, *, last: bool = False) -> None:
        await self._run("usage/report", id=job, token=token, reading=so_far.text, last=last)

    async def sample_storage(self, tenant: str, keep: float) -> None:
        await self._repeat("usage/sample_storage", tenant=tenant, keep=ms(keep))

    async def segments(self, tenant: str) -> tuple[dict[int, StoredDay], list[str]]:
        """Those that are stored, by day, and those that are not. Each is in just one of the two."""
        with self._connection.redis() as redis:
            both = redis.pipeline(transaction=True).hgetall(key("usage_days", tenant))
            days, unstored = decoded(await both.lrange(key("usage_segments", tenant), 0, -1).execute())
        return {int(day): StoredDay.parse(text) for day, text in days.items()}, unstored

    async def rows(self, tenant: str, segment: str) -> list[HourRow]:
        """Empty once it is stored."""
        rows = []
        for name, amounts in (await self._connection.hash("usage_rows", tenant, segment)).items():
            hour, _, work = name.partition(" ")
            template, labels = json.loads(work)
            rows.append(HourRow(int(hour), template, labels or {}, Amounts.parse(amounts)))
        return rows

    async def close_segment(self, tenant: str) -> tuple[str, StoredDay] | None:
        """The next one to store, and what is stored of its day."""
        found = await self._run("usage/close_segment", tenant=tenant)
        return (found["id"], StoredDay.parse(found["day"])) if found else None

    async def mark_stored(self, tenant: str, segment: str, before: StoredDay, total: Amounts) -> None:
        after = StoredDay(Amounts.total((before.total, total)), [*before.segments, segment])
        change = {"day": str(day_of(segment)), "before": before.text, "after": after.text}
        await self._run("usage/mark_stored", tenant=tenant, id=segment, **change)

    async def is_kept_for_backup(self, prefix: str) -> bool:
        """Call before deleting a day's segments. If a backup keeps them, they become garbage later."""
        return await Backups(self._connection).defer(prefix)

    async def forget_day(self, tenant: str, day: int) -> None:
        await self._call("HDEL", key("usage_days", tenant), day)

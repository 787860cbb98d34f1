"""Moves usage from the ledger to the object store, and deletes it when its time is over.

A segment is written once, and counts only when the ledger lists it. So any server may store it, or die.
"""

import asyncio
import time
from contextlib import suppress

from sandfleet.errors import NotFound

from ..ledger.accounts.amounts import Amounts
from ..ledger.accounts.meters import HourRow, Meters, StoredDay, day_of
from ..objects import Corrupt, ObjectStore
from ..runtime.thread_time import measured
from .segments import DaySummary, Segment, SegmentLost, date_of

_AT_ONCE = 100  # segments, so that one tenant cannot hold up retention


def _prefix(tenant: str, day: int) -> str:
    return f"usage/{tenant}/{date_of(day)}/"


def _key(tenant: str, segment: str) -> str:
    return f"{_prefix(tenant, day_of(segment))}{segment}.jsonl.gz"


class UsageStore:
    def __init__(self, meters: Meters, store: ObjectStore) -> None:
        self.meters, self._store = meters, store

    async def store_due(self, tenant: str) -> None:
        """Store the segments that are full, or whose day is over."""
        for _ in range(_AT_ONCE):
            if not (found := await self.meters.close_segment(tenant)):
                return
            if rows := await self.meters.rows(tenant, found[0]):  # or another server has just stored it
                await self._store_segment(tenant, *found, rows)

    async def _store_segment(self, tenant: str, segment: str, day: StoredDay, rows: list[HourRow]) -> None:
        summary = DaySummary(names_all=not day.segments)
        if day.segments:
            with suppress(SegmentLost):  # which must not keep later rows in Redis
                summary = (await self.read(tenant, day.segments[-1])).summary

        def encode() -> bytes:
            summary.add(rows)
            return Segment.encode(summary, rows)

        await self._store.put_bytes(_key(tenant, segment), await asyncio.to_thread(encode))
        await self.meters.mark_stored(tenant, segment, day, Amounts.total(row.amounts for row in rows))

    async def read(self, tenant: str, segment: str) -> Segment:
        name = _key(tenant, segment)
        try:
            data = await self._store.get_bytes(name)
        except NotFound:
            raise SegmentLost(name, "missing") from None
        except Corrupt:
            raise SegmentLost(name, "damaged") from None
        return await asyncio.to_thread(measured(lambda: Segment.decode(data, name)))

    async def objects(self, tenant: str, *, with_unstored: bool = False) -> list[str]:
        """The keys of all that the ledger lists. An unstored segment may have its object already."""
        days, unstored = await self.meters.segments(tenant)
        stored = [segment for day in days.values() for segment in day.segments]
        return [_key(tenant, segment) for segment in stored + (unstored if with_unstored else [])]

    async def expire(self, tenant: str, keep: float) -> None:
        days, _ = await self.meters.segments(tenant)
        for day in days:
            if day < first_kept_day(time.time(), keep):
                if not await self.meters.is_kept_for_backup(_prefix(tenant, day)):
                    await self._store.delete_prefix(_prefix(tenant, day))
                await self.meters.forget_day(tenant, day)


def first_kept_day(now: float, keep: float) -> int:
    return max(int((now - keep) // 86400), 0)

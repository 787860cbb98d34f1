"""Totals of usage over some hours, in groups."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from functools import partial
from itertools import compress
from operator import sub

from sandfleet.errors import InvalidRequest

from ..ledger.accounts.amounts import Amounts
from ..ledger.accounts.meters import StoredDay, day_of
from ..runtime.thread_time import measured
from .segments import Groups, Segment, Table, add_to, date_of
from .store import UsageStore

MOST_GROUPS, MOST_KEY_BYTES = 100_000, 32 << 20  # of a report, over all its pages
_PAGE_BYTES, _ROW_BYTES = 12 << 20, 200
_READ_AT_ONCE = 8

_Keyed = Collection[tuple[str, Sequence[int]]]  # amounts with their keys, which may repeat


class GroupPage:
    """The groups with the first `limit` keys after `after`, and the totals of all.

    Every page sums all groups, so without a limit on those a report's work would grow with their square.
    """

    def __init__(self, limit: int, after: str | None = None) -> None:
        self._limit, self._after = limit, after
        self._groups: Groups = {}
        self._key_bytes = 0
        self.total = Amounts()

    def add(self, total: Sequence[int], keyed: _Keyed) -> None:
        """What `total` has beyond `keyed` has no key."""
        self.total = Amounts.total((self.total, total))
        for key, amounts in keyed:
            self._key_bytes += 0 if key in self._groups else len(key.encode())
            add_to(self._groups, key, amounts)
        if len(self._groups) > MOST_GROUPS or self._key_bytes > MOST_KEY_BYTES:
            raise InvalidRequest(
                f"by: a report may have {MOST_GROUPS:,} rows, with {MOST_KEY_BYTES >> 20} MiB of keys, and "
                "this one has more; ask for a shorter time, or group by a label with fewer values"
            )

    def finish(self) -> tuple[list[tuple[str | None, Amounts]], str | None]:
        """The rows, and the `after` of the next page. What has no key ends the last page."""
        rows: list[tuple[str | None, Amounts]] = []
        size = 0
        for key in sorted(key for key in self._groups if self._after is None or key > self._after):
            if len(rows) == self._limit or size >= _PAGE_BYTES:
                return rows, rows[-1][0]
            rows.append((key, Amounts(*self._groups[key])))
            size += _ROW_BYTES + len(key.encode())
        if any(rest := Amounts(*map(sub, self.total, Amounts.total(self._groups.values())))):
            rows.append((None, rest))
        return rows, None


class UsageQuery:
    """Adds tenants' usage in `hours` to a page. Between its steps it awaits `pause`."""

    def __init__(
        self, store: UsageStore, by: str, hours: range, page: GroupPage, pause: Callable[[], Awaitable[None]]
    ) -> None:
        self._store, self._by, self._hours, self._page, self._pause = store, by, hours, page, pause

    async def add(self, tenant: str) -> None:
        await self._pause()
        days, unstored = await self._store.meters.segments(tenant)
        to_read: list[str] = []
        for segment in unstored:
            if self._hours_of(day_of(segment)):
                await self._pause()
                if rows := await self._store.meters.rows(tenant, segment):
                    self._page.add(*self._group(tenant, day_of(segment), Table.of(rows, self._by)))
                else:  # it has just been stored
                    to_read.append(segment)
        summarised: dict[str, StoredDay] = {}  # by the segment that has its summary
        for day, stored in days.items():
            if self._hours_of(day) < 24:
                to_read += stored.segments if self._hours_of(day) else ()
            elif key := self._only_key(tenant, day):
                self._page.add(stored.total, [(key, stored.total)])
            else:
                summarised[stored.segments[-1]] = stored
        async for name, found in self._read(tenant, list(summarised)):
            if (groups := found.summary.groups(self._by)) is None:
                to_read += summarised[name].segments
            else:
                self._page.add(summarised[name].total, groups.items())
        async for name, found in self._read(tenant, to_read):
            table = await asyncio.to_thread(measured(partial(found.table, self._by)))
            self._page.add(*self._group(tenant, day_of(name), table))

    async def _read(self, tenant: str, names: Sequence[str]) -> AsyncIterator[tuple[str, Segment]]:
        for start in range(0, len(names), _READ_AT_ONCE):
            some = names[start : start + _READ_AT_ONCE]
            found = await asyncio.gather(*(self._store.read(tenant, name) for name in some))
            for each in zip(some, found, strict=True):
                await self._pause()
                yield each

    def _hours_of(self, day: int) -> int:
        return len(range(max(day * 24, self._hours.start), min(day * 24 + 24, self._hours.stop)))

    def _only_key(self, tenant: str, day: int) -> str | None:
        """In a grouping that gives all the rows of a day the same."""
        return {"tenant": tenant, "day": date_of(day)}.get(self._by)

    def _group(self, tenant: str, day: int, table: Table) -> tuple[Amounts, _Keyed]:
        wanted = [hour in self._hours for hour in table.hours]
        total = Amounts.total(compress(table.amounts, wanted))
        if only := self._only_key(tenant, day):
            return total, [(only, total)] if any(wanted) else []
        keys = zip(table.keyed, table.keys, strict=True)
        return total, [(key, table.amounts[place]) for place, key in keys if wanted[place]]

"""Totals of usage over some hours, in groups. A page takes bounded memory, however many groups there are."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from operator import sub

from ..ledger.accounts.amounts import Amounts
from ..ledger.accounts.meters import HourRow, StoredDay, day_of
from ..runtime.aio import for_each_concurrently
from ..runtime.thread_time import measured
from .segments import Groups, add_to, date_of, key_of
from .store import UsageStore

_PAGE_BYTES, _ROW_BYTES = 12 << 20, 200
_READ_AT_ONCE = 4


class GroupPage:
    """The groups with the first `limit` keys after `after`, and the totals of all."""

    def __init__(self, limit: int, after: str | None = None) -> None:
        self._limit, self._after = limit, after
        self._groups: Groups = {}
        self._size = 0
        self._last: str | None = None  # of this page, once there are more keys than it holds
        self.total = self._keyed = Amounts()

    def add(self, total: Sequence[int], groups: Groups) -> None:
        """What `total` has beyond `groups` has no key."""
        self.total = Amounts.total((self.total, total))
        self._keyed = Amounts.total((self._keyed, *groups.values()))
        after, last = self._after, self._last
        for key, amounts in groups.items():
            if (after is None or key > after) and (last is None or key <= last):
                self._size += 0 if key in self._groups else _size_of(key)
                add_to(self._groups, key, amounts)
        if len(self._groups) > 2 * self._limit or self._size > 2 * _PAGE_BYTES:
            self._trim()

    def finish(self) -> tuple[list[tuple[str | None, Amounts]], str | None]:
        """The rows, and the `after` of the next page. What has no key ends the last page."""
        self._trim()
        rows: list[tuple[str | None, Amounts]] = [(key, Amounts(*each)) for key, each in self._groups.items()]
        if self._last is None and any(rest := Amounts(*map(sub, self.total, self._keyed))):
            rows.append((None, rest))
        return rows, self._last

    def _trim(self) -> None:
        kept: Groups = {}
        self._size = 0
        for key in sorted(self._groups):
            if len(kept) == self._limit or self._size >= _PAGE_BYTES:
                self._last = next(reversed(kept))
                break
            kept[key] = self._groups[key]
            self._size += _size_of(key)
        self._groups = kept


def _size_of(key: str) -> int:
    return _ROW_BYTES + len(key.encode())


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
                    self._page.add(*self._group(tenant, day_of(segment), rows))
                else:  # it has just been stored
                    to_read.append(segment)

        async def add_day(day: int) -> None:
            if not (self._hours_of(day) == 24 and await self._add_summary(tenant, day, days[day])):
                to_read.extend(days[day].segments)

        await for_each_concurrently(_READ_AT_ONCE, add_day, filter(self._hours_of, days))
        await for_each_concurrently(_READ_AT_ONCE, partial(self._add_rows, tenant), to_read)

    def _hours_of(self, day: int) -> int:
        return len(range(max(day * 24, self._hours.start), min(day * 24 + 24, self._hours.stop)))

    def _only_key(self, tenant: str, day: int) -> str | None:
        """In a grouping that gives all the rows of a day the same."""
        return {"tenant": tenant, "day": date_of(day)}.get(self._by)

    async def _add_summary(self, tenant: str, day: int, stored: StoredDay) -> bool:
        groups: Groups | None
        if key := self._only_key(tenant, day):
            groups = {key: stored.total}
        else:
            await self._pause()
            groups = (await self._store.read(tenant, stored.segments[-1])).summary.groups(self._by)
        if groups is not None:
            self._page.add(stored.total, groups)
        return groups is not None

    async def _add_rows(self, tenant: str, name: str) -> None:
        await self._pause()
        segment = await self._store.read(tenant, name)
        grouping = measured(lambda: self._group(tenant, day_of(name), segment.rows()))
        self._page.add(*await asyncio.to_thread(grouping))

    def _group(self, tenant: str, day: int, rows: Iterable[HourRow]) -> tuple[Amounts, Groups]:
        rows = [row for row in rows if row.hour in self._hours]
        total = Amounts.total(row.amounts for row in rows)
        if only := self._only_key(tenant, day):
            return total, {only: total} if rows else {}
        groups: Groups = {}
        for row in rows:
            if (key := key_of(row, self._by)) is not None:
                add_to(groups, key, row.amounts)
        return total, groups

"""The audit trail in the object store: JSON Lines, in parts that are written once.

The same events always give the same lines. So two servers that seal at once write parts that overlap and
agree, and a reader skips what it has seen.

A restore can undo the making of a tenant. A later tenant of that name numbers its events in another
*series*, so that neither ever reads the other's, whichever backup is restored next.
"""

import json
import re
import time
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing, suppress
from itertools import takewhile
from typing import Any, NamedTuple

from sandfleet.errors import NotFound
from sandfleet.models.audit import AuditHead, canonical, digest

from ..ledger import Ledger
from ..ledger.connection import datetime_of, ms
from ..objects import Corrupt, ObjectStore

FORMAT = 1
_PART = 1000  # events
_LONGEST_PART = 4 << 20
_SEAL_AFTER = 300.0
_WORK = re.compile(r"(?:job|sbx)_([0-9a-f]{11})[0-9a-f]{14}")
_SERIES = 10**12  # events
CLOCK_SKEW_MS = 3_600_000


class TrailPart(NamedTuple):
    first: int
    last: int
    time: int  # of its last event
    oldest: int  # when its oldest job or sandbox was created; readers skip most parts by this
    key: str
    size: int

    def is_in_series_of(self, head: AuditHead) -> bool:
        return self.first // _SERIES == head.seq // _SERIES


def chain(tenant: str, head: AuditHead, events: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    chained, last = [], head.hash
    for seq, event in enumerate(events, head.seq + 1):
        when = datetime_of(event["time"]).isoformat(timespec="milliseconds")
        line = {**event, "format": FORMAT, "tenant": tenant, "seq": seq, "time": when, "prev": last}
        last = line["hash"] = digest(line)
        chained.append(line)
    return chained


def creation_time(subject: str | None) -> int | None:
    """The id of a job or sandbox starts with the time at which it was made, by a server's clock."""
    return int(match[1], 16) if (match := _WORK.fullmatch(subject or "")) else None


def _is_same_event(event: Mapping[str, Any], line: Mapping[str, Any]) -> bool:
    before = AuditHead.model_construct(seq=line.get("seq", 1) - 1, hash=line.get("prev", ""))
    return chain(line.get("tenant", ""), before, [event]) == [line]


def _of_subject(subject: str | None, lines: list[bytes]) -> bytes:
    if subject:
        needle = canonical({"subject": subject})[1:-1]
        lines = [line for line in lines if needle in line and json.loads(line)["subject"] == subject]
    return b"".join(lines)


class AuditTrail:
    def __init__(self, ledger: Ledger, store: ObjectStore) -> None:
        self._audit, self._accounts, self._store = ledger.audit, ledger.accounts, store
        self._backups = ledger.backups

    async def seal_due(self, tenant: str) -> None:
        """Seal once there are many events or old ones, so that a quiet tenant makes no tiny parts."""
        _, oldest = await self._audit.pending(tenant, 1)
        if oldest and (
            oldest[0]["time"] < ms(time.time() - _SEAL_AFTER) or await self._audit.waiting(tenant) >= _PART
        ):
            await self.seal(tenant)

    async def seal(self, tenant: str) -> AuditHead:
        """Store all events so far, and return the head."""
        waiting = await self._audit.waiting(tenant)
        head, events = await self._audit.pending(tenant, _PART)
        goal = head.seq + waiting
        while events and head.seq < goal:
            chained, text, count = chain(tenant, head, events), bytearray(), 0
            while count < len(chained) and len(text) < _LONGEST_PART:
                text += canonical(chained[count]) + b"\n"
                count += 1
            last = events[count - 1]["time"]
            oldest = min(
                filter(None, (creation_time(event.get("subject")) for event in events[:count])), default=last
            )
            name = f"{head.seq + 1:016}-{head.seq + count:016}-{last}-{oldest}.jsonl"
            await self._store.put_bytes(f"audit/{tenant}/{name}", bytes(text))
            await self._audit.mark_sealed(tenant, head.seq, count, chained[count - 1]["hash"], len(text))
            head, events = await self._audit.pending(tenant, _PART)
        return head

    async def read(self, tenant: str, subject: str | None = None) -> AsyncGenerator[bytes, None]:
        """Whole lines, oldest first."""
        waiting = await self._audit.waiting(tenant)
        head, events = await self._audit.pending(tenant, _PART)
        if len(events) < waiting:  # fewer are chained here, so that reading makes no tiny parts
            head, events = await self.seal(tenant), []
        seen, created = 0, creation_time(subject)
        for part in await self.parts(tenant, head):
            may_have_it = created is None or (part.oldest <= created and part.time >= created - CLOCK_SKEW_MS)
            if seen < min(part.last, head.seq) and may_have_it:
                with suppress(NotFound):  # it has just expired
                    lines = (await self._store.get_bytes(part.key)).splitlines(keepends=True)
                    yield _of_subject(
                        subject, lines[max(seen + 1 - part.first, 0) : max(head.seq + 1 - part.first, 0)]
                    )
                    seen = part.last
        yield _of_subject(subject, [canonical(event) + b"\n" for event in chain(tenant, head, events)])

    async def expire(self, tenant: str, keep: float) -> None:
        head, _ = await self._audit.pending(tenant, 1)
        for part in await self._all_parts(tenant):
            if not part.is_in_series_of(head):
                continue
            if part.time >= ms(time.time() - keep):
                return
            if part.last >= head.first:
                await self._audit.mark_expired(tenant, part.last + 1)
            if not await self._backups.defer(part.key):
                await self._store.delete(part.key)

    async def catch_up(self, tenant: str) -> None:
        """For a restored ledger: go on after the events that were stored since its backup, which stay."""
        head, _ = await self._audit.pending(tenant, 1)
        later = [part for part in await self.parts(tenant, head) if part.last > head.seq]
        if not later:
            return
        seen, are_pending = head.seq, True
        for part in later:  # the first of their events were waiting in the backup's ledger
            lines = (await self._events(part))[max(seen + 1 - part.first, 0) :]
            seen = max(seen, part.last)
            while lines and are_pending:
                _, events = await self._audit.pending(tenant, min(len(lines), _PART))
                same = sum(1 for _ in takewhile(bool, map(_is_same_event, events, lines)))
                await self._audit.drop(tenant, same)
                lines, are_pending = lines[same:], 0 < same == len(events)
            if not are_pending:
                break
        last = max(later, key=lambda part: part.last)
        hashes = [str(line.get("hash")) for line in await self._events(last)]
        await self._audit.move_head(tenant, last.last, hashes[-1] if hashes else head.hash)

    async def begin_series(self, tenant: str) -> None:
        """For a restored ledger that lacks a tenant whose events are stored."""
        series = max((part.last // _SERIES for part in await self._all_parts(tenant)), default=0) + 1
        await self._audit.begin_after(tenant, series * _SERIES)

    async def orphans(self, tenant: str) -> list[TrailPart]:
        """The parts of other tenants that had this name."""
        head, _ = await self._audit.pending(tenant, 1)
        return [part for part in await self._all_parts(tenant) if not part.is_in_series_of(head)]

    async def stored_tenants(self) -> set[str]:
        async with aclosing(self._store.list("audit/")) as parts:
            return {part.key.split("/")[1] async for part in parts}

    async def _events(self, part: TrailPart) -> list[dict[str, Any]]:
        """Empty for a damaged part, which `verify` reports."""
        try:
            return [dict(json.loads(line)) for line in (await self._store.get_bytes(part.key)).splitlines()]
        except (NotFound, Corrupt, ValueError, TypeError):
            return []

    async def recount(self, tenant: str) -> None:
        """Bring the size that counts against the tenant's quota in line with the store."""
        head, _ = await self._audit.pending(tenant, 1)
        size = sum(part.size for part in await self.parts(tenant, head) if part.last <= head.seq)
        await self._accounts.count_audit(tenant, head.seq, size)

    async def parts(self, tenant: str, head: AuditHead) -> list[TrailPart]:
        """Not those that have expired, which a backup may keep."""
        parts = await self._all_parts(tenant)
        return [part for part in parts if part.is_in_series_of(head) and part.last >= head.first]

    async def _all_parts(self, tenant: str) -> list[TrailPart]:
        parts = []
        async with aclosing(self._store.list(f"audit/{tenant}/")) as objects:
            async for found in objects:
                first, last, when, oldest = found.key.rpartition("/")[2].removesuffix(".jsonl").split("-")
                parts.append(TrailPart(int(first), int(last), int(when), int(oldest), found.key, found.size))
        return sorted(parts)

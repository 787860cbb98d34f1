"""Requests that stay open until something changes in the ledger."""

import math
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

from sandfleet.errors import Unavailable
from sandfleet_store.backends import Backends
from sandfleet_store.ledger.events import Notifications
from sandfleet_store.ledger.jobs.record import JobRecord
from sandfleet_store.records import Records
from sandfleet_store.runtime.aio import for_each_concurrently

from .middleware.calls import current
from .paging import PAGE_BYTES

_ARCHIVED_AT_ONCE = 8
_IDS_TO_A_PLACE = 100  # of the tenant's `max_waiting`


class LongPolls:
    def __init__(self, notifications: Notifications) -> None:
        self._notifications, self._closing = notifications, False

    def close(self) -> None:
        """Send waits and log streams to other servers, so that they do not hold up the shutdown."""
        self._closing = True
        self._notifications.wake_all()

    def check_open(self) -> None:
        if self._closing:
            raise Unavailable("this server is stopping; ask again")

    async def poll(
        self, topics: Iterable[str], seconds: float = math.inf, recheck: float = 2.0, places: int = 1
    ) -> AsyncGenerator[None, None]:
        """For `seconds`, yield each time that the ledger is worth reading, starting now.

        Notifications can be lost, so it also yields every `recheck` seconds.
        """
        deadline = time.monotonic() + seconds
        with self._notifications.watch(topics) as watch:
            yield
            while (left := deadline - time.monotonic()) > 0:
                self.check_open()
                await current.get().wait(watch, left, recheck, places)
                yield


async def ended_jobs(
    polls: LongPolls, backends: Backends, tenant: str, ids: list[str], wait: float
) -> list[JobRecord]:
    topics, places = (f"end:{job_id}" for job_id in ids), 1 + len(ids) // _IDS_TO_A_PLACE
    async with aclosing(polls.poll(topics, wait, places=places)) as changes:
        async for _ in changes:
            found = await backends.ledger.jobs.read(tenant, ids, ended=True)
            archived = await _archived(backends.records, tenant, [id for id in ids if id not in found])
            if ended := [record for record in found.values() if record] + archived:
                return ended
    return []


async def _archived(records: Records, tenant: str, ids: list[str]) -> list[JobRecord]:
    """As many as make a page."""
    found: list[JobRecord] = []
    size, turn = 0, current.get().turn

    async def read(job_id: str) -> None:
        nonlocal size
        if size < PAGE_BYTES:
            found.append(record := await records.archived(tenant, job_id))
            size += record.size

    for start in range(0, len(ids), _ARCHIVED_AT_ONCE):
        if size >= PAGE_BYTES:
            break
        await turn.take()
        some = ids[start : start + _ARCHIVED_AT_ONCE]
        await for_each_concurrently(_ARCHIVED_AT_ONCE, lambda id: turn.measure(read(id)), some)
    return found

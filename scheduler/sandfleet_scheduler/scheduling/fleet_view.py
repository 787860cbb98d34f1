"""The fleet as requests see it, at a cost to Redis that does not grow with the fleet or its queue."""

import asyncio
import math
import time

from sandfleet_store.ledger import Ledger
from sandfleet_store.ledger.jobs.record import JobRecord
from sandfleet_store.ledger.scheduling.view import LaneKey, View

from .wait_reasons import Obstacle, explain, explain_wait, obstacle

# Up to so many workers and lanes, reading all costs little more than reading what has changed.
_SMALL = 16
_KEEP_OBSTACLES = 1.0


class FleetView:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._mirror = ledger, ledger.backlog.mirror(0)
        self._view, self._read_at = View([], [], {}), -math.inf
        self._reading: asyncio.Task[None] | None = None
        self._obstacles: dict[LaneKey, Obstacle] = {}
        self._obstacles_at = -math.inf

    @property
    def _small(self) -> bool:
        return len(self._view.hosts) + len(self._view.lanes) <= _SMALL

    async def read(self, max_age: float = 0.0) -> View:
        """Requests that ask at the same time share one reading.

        In a large fleet, what only time or a tenant's new rules have changed may be 30 seconds old.
        """
        oldest = time.monotonic() - max_age
        while self._read_at < oldest:
            self._reading = self._reading or asyncio.create_task(self._read())
            await asyncio.shield(self._reading)
        return self._view

    async def _read(self) -> None:
        began = time.monotonic()
        try:
            if self._small:
                self._mirror.invalidate()
            self._view, self._read_at = await self._mirror.view(), began
        finally:
            self._reading = None

    async def why_waiting(self, record: JobRecord, max_age: float = 0.0) -> str | None:
        if record.ending and record.grader and not record.done:
            grader = await self._ledger.jobs.find(record.tenant, record.grader)
            why = grader and await self.why_waiting(grader, max_age)
            return f"its grader has not started: {why}" if why else None
        if record.state == "held":
            approve = f"`sandfleet approve {record.id}`"
            return f"{record.held}; an approver other than its submitter must run {approve}"
        if record.blocked and (cause := await self._ledger.accounts.why_blocked(record.tenant)):
            return f"waiting for space: {cause}"
        starting = record.sandbox and record.state == "running" and not record.live
        if record.state not in ("queued", "suspended") and not starting:
            return None
        if record.waits or record.parent:
            return explain_wait(
                record, await self._ledger.waiting.of(record.id), await self._ledger.connection.now()
            )
        place = await self._ledger.backlog.position_in_lane(record)
        return explain(record, place, await self.read(max_age), self._obstacle)

    def _obstacle(self, key: LaneKey) -> Obstacle:
        """By the last reading. This looks at every worker, so a large fleet's answers are kept a while."""
        if self._small or time.monotonic() - self._obstacles_at >= _KEEP_OBSTACLES:
            self._obstacles, self._obstacles_at = {}, time.monotonic()
        if key not in self._obstacles:
            self._obstacles[key] = obstacle(key, self._view)
        return self._obstacles[key]

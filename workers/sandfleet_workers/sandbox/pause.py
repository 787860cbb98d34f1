"""Tells a running sandbox that the ledger has it as paused, which its lease only reports as `vacate`."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from sandfleet_store.ledger.jobs.record import JobRecord

_ASK_EVERY = 1.0
_FREEZE_WITHIN = 30.0


class PauseFollower:
    def __init__(self, vacate: asyncio.Event, read_record: Callable[[], Awaitable[JobRecord | None]]) -> None:
        self._vacate, self._read_record = vacate, read_record
        self._since: float | None = None

    @property
    def is_paused(self) -> bool:
        return self._since is not None

    @property
    def is_overdue(self) -> bool:
        """It has had its time to freeze."""
        return self._since is not None and time.monotonic() - self._since >= _FREEZE_WITHIN

    async def run(self) -> None:
        """Until cancelled. A pause can begin during a drain, and end before the freeze."""
        await self._vacate.wait()
        while True:
            record = await self._read_record()
            self._since = (self._since or time.monotonic()) if record and record.paused else None
            await asyncio.sleep(_ASK_EVERY)

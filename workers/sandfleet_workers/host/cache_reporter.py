"""Tells placement what this worker has cached, so that jobs come to where their chunks are."""

import asyncio
from collections.abc import Callable

from sandfleet_store.ledger.leases.workers import Workers
from sandfleet_store.ledger.scheduling.sketch import SLOTS, encode_sketch
from sandfleet_store.runtime.aio import in_thread
from sandfleet_store.runtime.retries import repeat_forever

from ..parts.store import PartStore

_EVERY = 1.0
_BYTES_PER_SECOND = 2000  # to Redis, so a large sketch is sent less often


class CacheReporter:
    def __init__(self, parts: PartStore, workers: Workers, name: str, lease: Callable[[], str]) -> None:
        self._parts, self._workers, self._name, self._lease = parts, workers, name, lease
        self._reported: tuple[str, int] | None = None

    async def run(self) -> None:
        async def step() -> None:
            await asyncio.sleep(max(_EVERY, await self.report() / _BYTES_PER_SECOND))

        await repeat_forever("reporting the cache", step, longest_pause=_EVERY)

    async def report(self) -> int:
        """Only if the cache has changed, or the lease is new. Returns how many bytes it sent."""
        if (state := (self._lease(), self._parts.changes)) == self._reported:
            return 0
        sketch = await in_thread(encode_sketch, await self._parts.local_records(SLOTS))
        if await self._workers.report_cache(self._name, state[0], sketch):
            self._reported = state
        return len(sketch)

import asyncio
from contextlib import suppress
from unittest.mock import AsyncMock

from sandfleet_scheduler.scheduling.scheduler import Scheduler
from sandfleet_store.runtime.settings import Settings


async def test_the_scheduler_stops_even_if_a_call_to_redis_swallows_the_cancellation():
    fleet, asking = AsyncMock(settings=Settings()), asyncio.Event()

    async def hang(*_):
        await asyncio.Future()

    async def swallow(*_):
        fleet.ledger.workers.expire = hang
        asking.set()
        with suppress(asyncio.CancelledError):
            await hang()
        return []

    fleet.ledger.backlog.mirror = lambda _: AsyncMock(view=hang)
    fleet.ledger.backlog.redeliver = fleet.ledger.history.record = hang
    fleet.ledger.workers.expire = swallow
    running = asyncio.create_task(Scheduler(fleet).run())
    await asking.wait()
    running.cancel()
    await asyncio.wait([running], timeout=30)
    assert running.cancelled()

import asyncio
from contextlib import suppress

from sandfleet_store.runtime.aio import stop


async def test_stopping_a_task_outlasts_a_library_that_swallows_the_cancellation():
    async def stubborn():
        with suppress(asyncio.CancelledError):
            await asyncio.Future()
        await asyncio.Future()

    task = asyncio.create_task(stubborn())
    await asyncio.sleep(0)
    await stop(task)
    assert task.cancelled()

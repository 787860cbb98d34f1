import asyncio
from contextlib import suppress

from sandfleet_store.runtime.aio import racing, stop


async def test_stopping_a_task_outlasts_a_library_that_swallows_the_cancellation():
    async def stubborn():
        with suppress(asyncio.CancelledError):
            await asyncio.Future()
        await asyncio.Future()

    task = asyncio.create_task(stubborn())
    await asyncio.sleep(0)
    await stop(task)
    assert task.cancelled()


async def test_a_race_ends_with_its_first_step_and_stops_the_others_in_order():
    stopped = []

    async def endless(name):
        try:
            await asyncio.Future()
        finally:
            stopped.append(name)

    async with racing(endless("first"), asyncio.sleep(0, "won"), endless("last")) as (_, winner, _):
        assert (winner.result(), stopped) == ("won", [])
    assert stopped == ["first", "last"]

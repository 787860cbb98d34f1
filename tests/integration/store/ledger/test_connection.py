import asyncio
from contextlib import suppress


async def test_a_cancel_at_any_step_of_a_call_is_never_lost(ledger):
    async def call_and_go_on():
        await ledger.tenants.get("default")
        went_on.append(asyncio.current_task().cancelling())

    went_on = []
    await ledger.tenants.get("default")
    for steps in range(40):
        task = asyncio.create_task(call_and_go_on())
        for _ in range(steps):
            await asyncio.sleep(0)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        await ledger.tenants.get("default")  # a cancel closes its connection
    assert not any(went_on)

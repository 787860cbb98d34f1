import asyncio
from contextlib import suppress

from sandfleet_store.ledger.connection import key
from tests.support.stand_in import eventually


async def countdown(fleet, job):
    with fleet.ledger.connection.redis() as redis:
        return await redis.zscore(key("deadlines"), job)


async def hold(api, fleet, job):
    """An open request, which has stopped a countdown."""
    await api.json("POST", f"/v1/jobs/{job}/tether", params={"grace": 600})
    assert await countdown(fleet, job)
    task = asyncio.create_task(api.post(f"/v1/jobs/{job}/tether", params={"grace": 1, "wait": 300}))

    async def stopped():
        return not await countdown(fleet, job)

    await eventually(stopped)
    return task


async def test_a_job_is_cancelled_once_its_connection_has_closed(api, fleet):
    job = await api.submit()
    (request := await hold(api, fleet, job)).cancel()
    with suppress(asyncio.CancelledError):
        await request
    ended = await api.json("GET", f"/v1/jobs/{job}", params={"wait": 50})
    assert (ended["state"], ended["reason"]) == ("cancelled", "the client that ran it has gone")


async def test_the_request_ends_with_the_job(api, fleet, worker):
    job = await api.submit()
    request = await hold(api, fleet, job)
    await worker.run(job)
    assert ((await request).json(), await countdown(fleet, job)) == ({"done": True}, None)


async def test_a_connection_that_was_replaced_starts_no_countdown(api, fleet):
    job = await api.submit()
    for holder in ("old", "new"):
        await fleet.ledger.jobs.tether(job, holder)
    await fleet.ledger.jobs.tether(job, "old", 600)
    assert not await countdown(fleet, job)


async def test_a_server_that_stops_starts_no_countdown(api, fleet, cluster):
    job = await api.submit()
    request = await hold(api, fleet, job)
    try:
        await asyncio.to_thread(cluster.servers[0].stop)
        assert ((await request).status_code, await countdown(fleet, job)) == (503, None)
    finally:
        cluster.servers[0].start()

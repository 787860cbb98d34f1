"""Creates, resumes and forks through the E2B front that are repeated, find no room, or are abandoned."""

import asyncio

import pytest

from sandfleet_scheduler.e2b import labels
from sandfleet_scheduler.e2b.ids import native_id, public_id
from sandfleet_store.runtime.aio import stop
from tests.support.processes import scaled
from tests.support.stand_in import StandIn, eventually

NEW = {"templateID": "base@1", "timeout": 300}


@pytest.fixture
async def worker(fleet, tmp_path):
    return await StandIn(fleet).join(address=f"unix:{tmp_path}/absent")


class Box:
    """Plays the worker of one sandbox."""

    def __init__(self, worker, id):
        self._worker, self._ledger = worker, worker.fleet.ledger
        self.id, self.route = id, f"/sandboxes/{public_id(id)}"

    async def record(self):
        return await self._ledger.jobs.find(None, self.id)

    async def until(self, condition):
        async def holds():
            return condition(await self.record())

        await eventually(holds, 10)

    async def start_for(self, request):
        """Return the request's answer. It must see a start, since a stand-in answers no probe."""
        while not request.done():
            if (await self.record()).state != "queued":
                await self._freeze()
                await self.until(lambda record: record.state == "queued" or request.done())
                continue
            self._token = (await self._worker.claim(self.id)).claim.token
            assert await self._ledger.sandboxes.go_live(self.id, self._token, "boot")
            await asyncio.wait([request], timeout=5)
        return request.result()

    async def pause(self):
        await self._ledger.sandboxes.pause(self.id, 3600, "test")
        await self._freeze()

    async def _freeze(self):
        if not (await self.record()).live:
            return
        snapshots = self._ledger.snapshots
        await snapshots.publish(self.id, self._token, snapshots.new_id(), "0" * 64, [])
        assert await self._ledger.sandboxes.mark_frozen(self.id, self._token, again=False)


async def newest(e2b, worker, count=1):
    async def listed():
        found = (await e2b.json("GET", "/v1/sandboxes"))["sandboxes"]
        return len(found) == count and found[0]["id"]

    return Box(worker, await eventually(listed))


async def create(e2b, worker, **request):
    creating = asyncio.create_task(e2b.json("POST", "/sandboxes", json=NEW, **request))
    await (box := await newest(e2b, worker)).start_for(creating)
    return box


async def test_a_repeated_create_leaves_its_paused_sandbox_as_it_is(e2b, worker):
    keyed = {"headers": {"idempotency-key": "once"}}
    await (box := await create(e2b, worker, **keyed)).pause()
    again = await e2b.json("POST", "/sandboxes", json=NEW, timeout=10, **keyed)
    assert (native_id(again["sandboxID"]), (await box.record()).paused) == (box.id, "memory")


async def test_a_resume_goes_on_for_those_who_have_not_hung_up(e2b, worker):
    await (box := await create(e2b, worker)).pause()
    first = asyncio.create_task(e2b.post(f"{box.route}/connect"))
    await box.until(lambda record: record.state == "queued")
    second = asyncio.create_task(e2b.json("POST", f"{box.route}/connect"))
    await stop(first)
    assert not (await asyncio.wait([second], timeout=1))[0]
    assert (await box.start_for(second))["state"] == "running"
    assert not (await box.record()).resuming


async def test_a_client_can_connect_until_a_policy_ends_the_sandbox(e2b, worker, connect):
    await connect("acme", policy={"lifetime": 400})
    box = await create(e2b, worker)
    await e2b.json("POST", f"{box.route}/connect", json={"timeout": 3600})
    status = (await box.record()).sandbox_status()
    assert 390 < (status.expires_at - status.created_at).total_seconds() <= 400


async def test_a_fork_that_is_abandoned_leaves_no_child(e2b, worker):
    await (box := await create(e2b, worker)).pause()
    forking = asyncio.create_task(e2b.post(f"{box.route}/fork"))
    await (child := await newest(e2b, worker, 2)).until(lambda record: record.worker)
    await stop(forking)
    await child.until(lambda record: record.done)


@pytest.mark.full
async def test_a_create_fails_in_time_though_its_worker_is_silent(cluster, e2b, worker):
    hasty = cluster.add_server(e2b=True, e2b_wait=3)
    try:
        creating = asyncio.create_task(e2b.post(f"{hasty.url}/sandboxes", json=NEW, timeout=30))
        await worker.claim((box := await newest(e2b, worker)).id)
        assert ((await creating).status_code, bool((await box.record()).cancel)) == (503, True)
    finally:
        hasty.stop()


async def test_a_snapshot_cannot_take_the_name_of_a_template_with_another_tag(e2b, worker):
    box = await create(e2b, worker)
    job = await e2b.json("POST", "/v1/templates/app/builds", json={"recipe": {"dockerfile": "FROM scratch"}})
    await worker.end_build(job["id"], "app")
    refused = await e2b.post(f"{box.route}/snapshots", json={"name": "app:prod"})
    assert (refused.status_code, "names a template" in refused.text) == (409, True)
    await box.pause()
    await e2b.json("POST", f"/v1/sandboxes/{box.id}/snapshot", json={"labels": {labels.NAME: "app:prod"}})
    refused = await asyncio.wait_for(e2b.post("/sandboxes", json={"templateID": "app:prod"}), scaled(10))
    assert (refused.status_code, "has no tag prod" in refused.text) == (404, True)

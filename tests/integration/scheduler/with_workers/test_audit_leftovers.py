"""The audit events that a worker could not send."""

import asyncio

from sandfleet.errors import Unavailable
from sandfleet_store.runtime.aio import background
from sandfleet_workers.attempt.audit import AuditBuffer, send_unsent_events
from tests.support.stand_in import eventually


async def test_events_that_an_attempt_left_unsent_are_sent_later_and_once(
    fleet, api, worker, tmp_path, monkeypatch
):
    (tmp_path / "worker").mkdir()
    claims = [(await worker.claim(await api.submit())).claim for _ in range(2)]
    ended, running = [AuditBuffer(claim, fleet.ledger.audit, tmp_path / "worker/audit") for claim in claims]

    async def hosts():
        events = (await fleet.ledger.audit.pending("acme", 100))[1]
        return [(each["host"], each.get("late")) for each in events if each["event"] == "network.allowed"]

    async def away(*_):
        refused.set()
        raise Unavailable("Redis is away")

    ended.note("network.allowed", host="sent.test")
    async with background(ended.ship()):
        await eventually(lambda: asyncio.sleep(0, not ended._events))
    ended.note("network.allowed", host="left.test")
    running.note("network.allowed", host="running.test")
    with monkeypatch.context() as outage:
        outage.setattr(fleet.ledger.audit, "note_all", away)
        refused = asyncio.Event()
        async with background(ended.flush()):
            await refused.wait()

    files = (tmp_path / "worker/audit").iterdir
    async with background(send_unsent_events(fleet.ledger.audit, tmp_path / "worker/audit")):
        await eventually(lambda: asyncio.sleep(0, len(list(files())) == 1))
    await running.flush()
    assert await hosts() == [("sent.test", None), ("left.test", True), ("running.test", None)]
    assert list(files()) == []

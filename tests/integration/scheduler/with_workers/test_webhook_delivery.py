"""A worker's webhooks, with a real ledger and receivers on loopback."""

import asyncio
import socket
from dataclasses import replace
from ipaddress import ip_network

import pytest

from sandfleet import verify_webhook
from sandfleet_store.ledger import Ledger
from sandfleet_store.ledger.jobs.webhooks import MAX_IN_FLIGHT
from sandfleet_store.secrets.rotation import rotate
from sandfleet_workers import webhooks
from tests.support.receiver import Receiver
from tests.support.redis import RedisServer
from tests.support.stand_in import eventually


@pytest.fixture
async def sender(fleet):
    settings = fleet.settings.model_copy(update={"webhook_allow": [ip_network("127.0.0.1/32")]})
    sender = webhooks.WebhookSender(replace(fleet, settings=settings))
    yield sender
    await sender.close()


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


async def ended(api, url):
    job = await api.submit(webhook=url)
    await api.json("POST", f"/v1/jobs/{job}/cancel")
    return job


async def outcome(api, job):
    async def settled():
        return (state := (await api.job(job))["webhook"]) != "pending" and state

    return await eventually(settled)


async def test_a_slow_store_does_not_use_up_the_receivers_time(fleet, api, sender, receiver, monkeypatch):
    loop, status = asyncio.get_running_loop(), fleet.records.status
    clock = loop.time

    async def slow(record):
        monkeypatch.setattr(loop, "time", lambda: clock() + 20)
        for _ in range(3):  # for the timers that are now due
            await asyncio.sleep(0)
        return await status(record)

    job = await ended(api, receiver.url)
    monkeypatch.setattr(fleet.records, "status", slow)
    await sender._deliver("acme", job)
    assert (await api.job(job))["webhook"] == "delivered"


async def test_one_tenants_silent_receiver_does_not_hold_up_another(
    connect, api, sender, receiver, monkeypatch
):
    monkeypatch.setattr(webhooks, "_AT_ONCE", 4)
    monkeypatch.setattr(webhooks, "_FOR_EACH_TENANT", 1)
    monkeypatch.setattr(webhooks, "_TIMEOUT", 3600)
    other = await connect("other")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        stuck = [await ended(other, f"http://127.0.0.1:{silent.getsockname()[1]}") for _ in range(6)]
        for job in stuck:
            sender.deliver("other", job)
        sender.deliver("acme", job := await ended(api, receiver.url))
        assert await outcome(api, job) == "delivered"
    assert all([(await outcome(other, job)).startswith("retrying") for job in stuck]), "none was dropped"


async def test_one_tenants_backlog_of_webhooks_does_not_come_before_anothers(tmp_path):
    with RedisServer(tmp_path, appendonly=False) as server, server.client() as redis:
        backlog = {f"busy:job_{number:04}": number for number in range(3 * MAX_IN_FLIGHT)}
        redis.zadd("sf:webhooks", backlog | {"quiet:job_1": len(backlog)})
        redis.zadd("sf:leases", {"worker": 0})
        ledger = Ledger(server.url)
        taken = await ledger.webhooks.take(3600)
        assert (("quiet", "job_1") in taken, len(taken)) == (True, MAX_IN_FLIGHT + 1)
        assert await ledger.webhooks.take(3600) == []
        seen = []
        while taken:
            for webhook in taken:
                await ledger.webhooks.settle(*webhook, failure=None, pauses=[])
            seen += [f"busy:{job}" for tenant, job in taken if tenant == "busy"]
            taken = await ledger.webhooks.take(3600)
        assert (seen, redis.keys("sf:webhook*")) == (list(backlog), [])
        await ledger.close()


async def test_during_an_overlap_a_webhook_verifies_with_either_secret(fleet, connect, sender, receiver):
    api = await connect("acme", ["admin"])

    async def secret():
        return (await api.json("GET", "/v1/tenants/acme/webhook-secret"))["secret"]

    old = await secret()
    await rotate(fleet)
    sender.deliver("acme", job := await ended(api, receiver.url))
    assert await outcome(api, job) == "delivered"
    [(headers, body)] = receiver.received["/"]
    assert [verify_webhook(body, headers, each).data.id for each in {old, await secret()}] == [job, job]

"""A failover without Sentinel: the address moves, and the old master stays up and answers READONLY."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from sandfleet.errors import Unavailable
from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger import Ledger, connection
from sandfleet_store.ledger.jobs.submission import Submission, SubmitSettings
from sandfleet_store.runtime import celery_tasks
from sandfleet_store.runtime.aio import background
from sandfleet_store.runtime.retries import retry_while_unavailable
from sandfleet_store.runtime.settings import Settings
from tests.support.faults import stalled
from tests.support.ledger import submit
from tests.support.processes import scaled
from tests.support.redis import ForwardedPair, wait_for_replica
from tests.support.stand_in import eventually


@asynccontextmanager
async def opened(url):
    ledger = Ledger(url, timeout=scaled(30))
    try:
        yield ledger
    finally:
        await ledger.close()


@pytest.fixture
def pair(tmp_path):
    with ForwardedPair(tmp_path) as pair:
        yield pair


@pytest.fixture
async def ledger(pair):
    async with opened(pair.url) as ledger:
        await ledger.open()
        yield ledger


async def test_one_refused_write_moves_every_connection_to_the_new_master(pair, ledger):
    await asyncio.gather(*(ledger.tenants.all() for _ in range(8)))  # fills the pool
    pair.swap_roles()
    pair.move_address()
    with pytest.raises(Unavailable, match="read only replica"):
        await submit(ledger)
    job = await submit(ledger)
    found = await asyncio.gather(*(ledger.jobs.read(None, [job]) for _ in range(8)))
    assert all(job in each for each in found)


@pytest.mark.parametrize("idle_connections", [0, 1])
async def test_a_subscription_follows_though_the_address_moves_late(pair, ledger, idle_connections):
    async def subscribed(server):
        with server.client() as client:
            return client.pubsub_numsub("sf:events")[0][1]

    async def tried_again():
        return old.info("stats")["total_connections_received"] > connections

    async with background(ledger.job_events().listen()), asyncio.timeout(scaled(30)):
        await eventually(lambda: subscribed(pair.old))  # on the one connection that the pool had
        if idle_connections:
            await ledger.tenants.all()
        pair.swap_roles()
        with pytest.raises(Unavailable):
            await submit(ledger)
        with pair.old.client() as old:
            connections = old.info("stats")["total_connections_received"]
            await eventually(tried_again)
        pair.move_address()
        await eventually(lambda: subscribed(pair.new))
        assert not await subscribed(pair.old)
        assert await submit(ledger)


async def test_a_replica_is_not_read_from(pair):
    async with opened(pair.new.url) as ledger:
        with pytest.raises(Unavailable, match="it is a replica"):
            await ledger.tenants.all()


async def test_the_sender_of_messages_follows(pair):
    sender = celery_tasks.TaskSender(pair.url)
    try:
        await sender.send(celery_tasks.PING, "before")
        pair.swap_roles()
        pair.move_address()
        await sender.send(celery_tasks.PING, "after")
    finally:
        sender.close()
    with pair.new.client() as client:
        assert (client.llen("before"), client.llen("after")) == (1, 1)


async def test_by_default_a_submit_waits_for_a_replica_only_while_it_is_in_step(pair, ledger, monkeypatch):
    async def submit_once():
        submission = Submission(JobSpec(command="true"), "base@1")
        return await ledger.jobs.enter("default", submission, SubmitSettings(replicas=Settings().replicas))

    monkeypatch.setattr(connection, "_MOST_LAG", 3600)  # however slow this machine is
    wait_for_replica(pair.old)
    with pair.new.client() as replica:
        accepted = await retry_while_unavailable("the replica", submit_once)
        assert replica.exists(f"sf:job:{accepted.id}")
    with stalled(pair.new):
        with pytest.raises(Unavailable, match="only 0 of 1 Redis replicas"):
            await submit_once()
        monkeypatch.undo()
        async with asyncio.timeout(scaled(30)):
            assert await retry_while_unavailable("the replica to fall behind", submit_once)

"""Search, held artifacts, a held job's uploads and a stopping worker, through the command line."""

import asyncio
import json

import pytest

from tests.support.cluster import clean_environment, sandfleet

pytestmark = pytest.mark.full


@pytest.fixture
def run(cluster):
    async def run(who, *arguments, check=True):
        env = clean_environment(url=cluster.servers[0].url, token=who.token.token)
        return await asyncio.to_thread(sandfleet, *arguments, env=env, check=check)

    return run


async def test_listings_take_a_search_and_a_verdict(run, connect, worker):
    api = await connect("acme", policy={"hold": [{"what": "artifacts", "labels": {"data": "customer"}}]})
    held, other = (
        await api.submit(labels={"data": "customer"}, artifacts=["out"]),
        await api.submit(delay="1h"),
    )
    await worker.run(held, artifacts={"out": b"report"})
    box, _ = [await api.json("POST", "/v1/sandboxes", json={"labels": {"chat": n}}) for n in ("7", "70")]
    batch, _ = [await api.json("POST", "/v1/batches", json={"name": name}) for name in ("Nightly", "weekly")]
    for arguments, found in {
        ("jobs", "--export", "held"): held,
        ("jobs", "--search", other[-8:]): other,
        ("jobs", "--state", "waiting"): other,
        ("sandbox", "list", "--search", "chat=7"): box["id"],
        ("batches", "--search", "night"): batch["id"],
    }.items():
        assert [each["id"] for each in json.loads((await run(api, *arguments, "--json")).stdout)] == [found]


async def test_an_approver_reads_an_upload(run, connect):
    api, approver = (
        await connect("acme", policy={"hold": [{"what": "job"}]}),
        await connect("acme", ["approve"]),
    )
    source = await api.upload(data := bytes(range(256)) * 5000)
    job = await api.submit(stdin={"source": source})
    assert (await run(approver, "spec", job, "--read", source)).stdout == data
    assert b"is not upload:SHA256" in (await run(approver, "spec", job, "--read", "../x", check=False)).stderr


async def test_the_drain_of_a_stopping_worker_cannot_be_undone(run, operator, worker):
    await worker.begin_to_stop()
    refused = await run(operator, "drain", worker.name, "--undo", check=False)
    assert (refused.returncode, b"was told to stop on its host" in refused.stderr) == (125, True)
    assert b" stopping " in (await run(operator, "workers")).stdout

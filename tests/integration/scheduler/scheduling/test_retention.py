import asyncio

import pytest

from sandfleet import Forbidden, Unavailable
from sandfleet_store.log_format import SEGMENT
from sandfleet_store.runtime.aio import background
from tests.support.cluster import Cluster
from tests.support.stand_in import StandIn, eventually, fleet_of, retention


async def stored(fleet):
    return [found.key async for found in fleet.store.list()]


def mentions(cluster, text):
    """The keys in Redis whose name or content has `text`."""
    with cluster.redis.client() as redis:
        read = {
            b"string": redis.get,
            b"hash": redis.hgetall,
            b"set": redis.smembers,
            b"zset": lambda key: redis.zrange(key, 0, -1),
        }
        return [key for key in redis.scan_iter() if text in f"{key}{read.get(redis.type(key), str)(key)}"]


async def readable(api, job):
    routes = ("", "?wait=1", "/logs?cursor=1:0", "/logs?stream=stdout&attempt=1", "/artifacts/out")
    answers = [await api.get(f"/v1/jobs/{job}{route}") for route in routes]
    return [(answer.status_code, answer.content) for answer in answers]


async def test_an_archived_job_reads_the_same_until_it_expires(cluster, api, connect, fleet, worker):
    job = await api.submit()
    await (await worker.claim(job)).write(b"x" * SEGMENT + b"only in Redis")
    await worker.leave()
    await (await StandIn(fleet, "next").join()).run(job, b"second", artifacts={"out": b"report"})
    before = await readable(api, job)
    assert {status for status, _ in before} == {200}
    assert mentions(cluster, job)

    assert await retention(fleet).archive() == 0
    assert await retention(fleet, archive_after=0).archive() == 1
    await retention(fleet).expire()
    # The lost attempt's meter waits for a last report, and expires by itself.
    assert [key.split(b":")[1] for key in mentions(cluster, job)] == [b"meter"]
    assert await readable(api, job) == before
    assert (await api.json("POST", f"/v1/jobs/{job}/cancel"))["state"] == "succeeded"
    assert {status for status, _ in await readable(await connect("rival"), job)} == {404}

    await retention(fleet, keep_jobs=-1).expire()
    assert {status for status, _ in await readable(api, job)} == {404}
    assert await stored(fleet) == []


async def test_beyond_its_size_the_ledger_gives_up_its_oldest_finished_jobs_only(api, fleet, worker):
    waiting, *ended = [await api.submit() for _ in range(4)]
    for job in ended:
        await worker.run(job)
    assert await retention(fleet, ledger_jobs=1).archive() == 2
    assert [job["id"] for job in (await api.json("GET", "/v1/jobs"))["jobs"]] == [ended[-1], waiting]


async def test_a_key_finds_its_job_in_the_archive_and_repeating_it_does_not_prolong_it(
    cluster, api, fleet, worker
):
    job = await api.submit(idempotency_key="nightly")
    await worker.run(job)
    await retention(fleet, archive_after=0).archive()
    [key] = mentions(cluster, job)
    with cluster.redis.client() as redis:
        expiry = redis.pexpiretime(key)
        assert await api.submit(idempotency_key="nightly") == job
        assert redis.pexpiretime(key) == expiry > 0


async def test_an_upload_stays_while_a_job_needs_it(api, fleet, worker):
    used, unused = await api.upload(b"used"), await api.upload(b"unused")
    job = await api.submit(stdin={"source": used})
    await retention(fleet).collect_uploads()
    assert len(await stored(fleet)) == 2

    await retention(fleet, keep_uploads=0).collect_uploads()
    await api.refusal(404, "GET", f"/v1/uploads/{unused.removeprefix('upload:')}")
    attempt = await worker.claim(job)
    assert await stored(fleet) == list(attempt.claim.uploads.values())

    await attempt.end()
    await retention(fleet, keep_uploads=0).collect_uploads()
    assert await stored(fleet) == []


@pytest.mark.parametrize("step", [1, 200])
async def test_jobs_that_never_stop_ending_do_not_hold_up_the_other_duties(api, fleet, monkeypatch, step):
    monkeypatch.setattr("sandfleet_scheduler.scheduling.retention._STEP", step)
    upload, busy = (
        await api.upload(b"unused"),
        retention(fleet, ledger_jobs=0, keep_uploads=0, retention_every=0),
    )
    archive = busy.archive

    async def archive_after_another_has_ended():
        await fleet.ledger.jobs.cancel("acme", await api.submit())
        return await archive()

    async def collected():
        return not any(upload.removeprefix("upload:") in key for key in await stored(fleet))

    monkeypatch.setattr(busy, "archive", archive_after_another_has_ended)
    async with background(busy.run()):
        await eventually(collected)


async def test_several_at_once_lose_no_record_and_no_live_log(api, fleet, worker):
    jobs = [await api.submit(max_faults=0) for _ in range(8)]
    for job in jobs:
        await (await worker.claim(job)).write(job.encode())
    await worker.leave()

    async def archive(head_start):
        for _ in range(head_start):
            await fleet.ledger.webhooks.count()
        await retention(fleet, archive_after=0).archive()

    await asyncio.gather(*map(archive, (0, 0, 3, 10, 30)))
    for job in jobs:
        assert (await api.get(f"/v1/jobs/{job}/logs?stream=stdout")).text == job
    await asyncio.gather(*(retention(fleet, keep_jobs=-1).expire() for _ in range(3)))
    assert await stored(fleet) == []


def refuse(monkeypatch, store, method, text):
    """As a bucket's policy might, for the keys that contain `text`."""
    works = getattr(store, method)

    async def refusing(key, *more):
        if text in key:
            raise Forbidden(f"Access to {key} is denied")
        await works(key, *more)

    monkeypatch.setattr(store, method, refusing)


@pytest.mark.parametrize("method", ["put_bytes", "delete_prefix"])
async def test_a_job_that_cannot_be_archived_or_deleted_holds_up_no_other(
    api, fleet, worker, monkeypatch, method
):
    monkeypatch.setattr("sandfleet_scheduler.scheduling.retention._STEP", 1 if method == "put_bytes" else 200)
    stuck, *others = jobs = [await api.submit() for _ in range(3)]
    for job in jobs:
        await worker.run(job, b"log")
    overdue = retention(fleet, keep_jobs=-1)
    with monkeypatch.context() as patch:
        refuse(patch, fleet.store, method, stuck)
        await overdue.clean()
    assert [(await api.get(f"/v1/jobs/{job}")).status_code for job in (stuck, *others)] == [200, 404, 404]

    await overdue.clean()
    assert await stored(fleet) == []
    assert (await fleet.ledger.accounts.space("acme")).stored == 0


async def test_garbage_that_cannot_be_deleted_holds_up_no_other_and_stays_counted(api, fleet, monkeypatch):
    stuck, _ = [(await api.upload(data)).removeprefix("upload:") for data in (b"stuck", b"another")]
    with monkeypatch.context() as patch:
        refuse(patch, fleet.store, "delete", stuck)
        await retention(fleet, keep_uploads=0).clean()
    assert [stuck in key for key in await stored(fleet)] == [True]
    assert (await fleet.ledger.accounts.space("acme")).stored == len(b"stuck")
    await retention(fleet).clean()
    assert await stored(fleet) == []


async def test_steps_that_fail_hold_up_no_later_one(api, fleet, worker, monkeypatch):
    async def fails(*_):
        raise Unavailable("not now")

    for part, step in (
        (fleet.ledger.snapshots, "collect"),
        (fleet.trail, "seal_due"),
        (fleet.trail, "expire"),
    ):
        monkeypatch.setattr(part, step, fails)
    await fleet.store.put_bytes("expiry/0-damaged", b"{")
    await worker.run(await api.submit(stdin={"source": await api.upload(b"input")}), b"log")
    await retention(fleet, keep_jobs=-1, keep_uploads=0).clean()
    assert await stored(fleet) == ["expiry/0-damaged"]


@pytest.mark.full
async def test_two_servers_leave_nothing_of_old_jobs(tmp_path):
    brief = dict.fromkeys(("archive_after", "retention_every"), "50ms") | {"keep_jobs": "1s"}
    with Cluster(tmp_path, claim_within="1h", **brief) as cluster:
        servers = [cluster.add_server(), cluster.add_server()]
        async with fleet_of(cluster) as fleet:
            worker = await StandIn(fleet).join()
            for number in range(20):
                job = cluster.call("POST", "/v1/jobs", json={"command": "true", "idempotency_key": number})
                await worker.run(job["id"], b"log", artifacts={"out": b"report"})

            async def nothing_left():
                return not mentions(cluster, "job_") and not await stored(fleet)

            await eventually(nothing_left)
        assert [event for server in servers for event in server.events() if event["level"] != "info"] == []

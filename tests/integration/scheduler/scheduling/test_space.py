"""A tenant's bytes in the object store and in Redis: counted, limited and given back."""

import asyncio
import hashlib
import json
import os

import pytest

from sandfleet import AsyncClient, Client, Conflict, NotFound, TooLarge
from sandfleet.models.fleet import TenantRules
from sandfleet.models.spec.units import MIB
from sandfleet_scheduler.scheduling.recount import recount
from sandfleet_store.ledger.leases.attempts import Outcome
from sandfleet_store.ledger.storage.parts import NewPart
from sandfleet_store.ledger.storage.templates import StepLayer
from sandfleet_store.log_format import SEGMENT
from tests.integration.scheduler.with_clients.test_sdk import call
from tests.support.stand_in import StandIn, eventually, retention

LARGE = {"command": "true", "stdin": "x" * 200_000}


async def used(api):
    tenant = await api.json("GET", "/v1/tenants/acme")
    return tenant["stored_bytes"], tenant["ledger_bytes"]


async def check_stored(api, fleet):
    """The count is what the store holds. Returns it."""
    listed = sum([found.size async for found in fleet.store.list() if "/acme/" in found.key])
    assert (await used(api))[0] == listed
    return listed


def charged(cluster):
    """The kinds of keys that count against a quota."""
    with cluster.redis.client() as redis:
        charges = redis.hgetall("sf:charges")
        total = sum(int(charge.split()[1]) for charge in charges.values() if charge.startswith(b"acme "))
        assert int(redis.hget("sf:tenant:acme", "ledger_bytes")) == total
    return {name.decode().split(":")[1] for name in charges}


async def busy_past(api, fleet, worker):
    """A job with an upload, a lost attempt, a retried one and artifacts, and a plain job."""
    plain = await api.submit()
    await worker.run(plain, b"plain")
    job = await api.submit(retries=1, stdin={"source": await api.upload(b"input")}, idempotency_key="k")
    await (await worker.claim(job)).write(b"x" * SEGMENT + b"only in Redis")
    await worker.leave()
    worker = await StandIn(fleet, "next").join()
    await worker.run(job, b"second", outcome=Outcome("failed", exit_code=1), artifacts={"a": b"1" * 300})
    await worker.run(job, b"third", artifacts={"a": b"2" * 500, "same": b"2" * 500})
    return plain, job


@pytest.fixture
async def admin(connect):
    return await connect("acme", ["admin"])


async def test_stored_bytes_follow_the_store_until_retention_has_deleted_all(cluster, api, fleet, worker):
    await busy_past(api, fleet, worker)
    await api.upload(b"input")
    await retention(fleet).collect_uploads()
    assert await check_stored(api, fleet) > SEGMENT
    await fleet.trail.seal("acme")
    await check_stored(api, fleet)
    await asyncio.gather(*(retention(fleet, archive_after=0).archive() for _ in range(3)))
    await recount(fleet)
    await check_stored(api, fleet)

    overdue = {"keep_jobs": -1, "keep_uploads": 0, "keep_audit": -1}
    await asyncio.gather(*(retention(fleet, **overdue).clean() for _ in range(3)))
    await retention(fleet, **overdue).clean()
    assert await check_stored(api, fleet) == 0
    assert charged(cluster) == {"token", "once"}


@pytest.mark.parametrize("dies_at", ["forget", "refund_archives"])
async def test_a_server_that_dies_in_retention_leaves_the_count_right(
    api, fleet, worker, monkeypatch, dies_at
):
    async def die(*_):
        raise ConnectionError

    for _ in range(2):
        await worker.run(await api.submit(), b"log")
    with monkeypatch.context() as patch:
        patch.setattr(fleet.ledger.jobs if dies_at == "forget" else fleet.ledger.accounts, dies_at, die)
        await retention(fleet, archive_after=0, keep_jobs=86400 if dies_at == "forget" else -1).clean()
    await retention(fleet, archive_after=0).archive()
    await retention(fleet, keep_jobs=86400 if dies_at == "forget" else -1).expire()
    assert bool(await check_stored(api, fleet)) == (dies_at == "forget")


@pytest.mark.parametrize("archived", [False, True])
async def test_removing_a_job_gives_its_bytes_back_once(api, fleet, worker, archived):
    plain, job = await busy_past(api, fleet, worker)
    if archived:
        await retention(fleet, archive_after=0).archive()
    answers = await asyncio.gather(*(api.delete(f"/v1/jobs/{job}") for _ in range(3)))
    assert 204 in {answer.status_code for answer in answers} <= {204, 404}
    assert 0 < await check_stored(api, fleet) < SEGMENT
    await api.refusal(404, "GET", f"/v1/jobs/{job}")
    assert (await api.get(f"/v1/jobs/{plain}/logs?stream=stdout")).content == b"plain"
    assert await api.submit(idempotency_key="k") != job


@pytest.mark.parametrize(("verdict", "status"), [("approve", 201), ("reject", 403)])
async def test_the_verdict_on_a_removed_job_still_stands_for_its_snapshot(
    connect, fleet, worker, verdict, status
):
    api = await connect("acme", policy={"hold": [{"what": "artifacts", "labels": {"a": "1"}}]})
    approver, job = await connect("acme", ["approve"]), await api.submit(after="freeze", labels={"a": "1"})
    attempt, snapshot = await worker.claim(job), fleet.ledger.snapshots.new_id()
    await fleet.ledger.snapshots.publish(job, attempt.claim.token, snapshot, "0" * 64, [])
    await attempt.end()
    await approver.json("POST", f"/v1/jobs/{job}/{verdict}")
    assert (await api.delete(f"/v1/jobs/{job}")).status_code == 204
    for kind, fields in (("jobs", {"command": "ls"}), ("sandboxes", {})):
        assert (await api.post(f"/v1/{kind}", json={"from": snapshot, **fields})).status_code == status


async def test_a_job_that_is_removed_while_it_is_archived_does_not_come_back(api, fleet, worker, monkeypatch):
    job, put = await api.submit(), fleet.store.put_bytes
    await worker.run(job, b"log")

    async def put_too_late(key, data):
        if job in key:
            assert (await api.delete(f"/v1/jobs/{job}")).status_code == 204
        await put(key, data)

    monkeypatch.setattr(fleet.store, "put_bytes", put_too_late)
    await retention(fleet, archive_after=0).clean()
    await api.refusal(404, "GET", f"/v1/jobs/{job}")
    assert await check_stored(api, fleet) == 0


async def test_pruning_takes_only_the_tenants_own_that_is_old_and_unused(
    cluster, admin, connect, fleet, worker
):
    rival = await connect("rival")
    await worker.run(theirs := await rival.submit(stdin={"source": await rival.upload(b"input")}), b"log")
    await worker.run(await admin.submit(), b"archived")
    await retention(fleet, archive_after=0).archive()
    await busy_past(admin, fleet, worker)
    await admin.json("POST", "/v1/batches", json={"name": "idle"})
    layer = await fleet.ledger.parts.begin("1" * 64)
    await fleet.store.put_bytes(layer, b"layer")
    await fleet.ledger.parts.complete(NewPart("1" * 64, "acme", cached=True), layer, 5)
    before, _ = await used(admin)
    await fleet.ledger.templates.keep_step("acme", "step", StepLayer("1" * 64), 3600)
    assert (await used(admin))[0] == before + 5
    queued = await admin.submit(stdin={"source": await admin.upload(b"needed")})

    assert not any((await admin.json("POST", "/v1/prune", json={"older_than": "1h"})).values())
    pruned = await admin.json("POST", "/v1/prune", json={"older_than": 0})
    assert pruned == {"jobs": 3, "uploads": 1, "batches": 1, "steps": 1, "more": False}
    assert await check_stored(admin, fleet) == len(b"needed")
    assert not await fleet.store.stat(layer)
    assert charged(cluster) == {"token", "job", "upload"}
    assert (await admin.job(queued))["state"] == "queued"
    assert (await rival.get(f"/v1/jobs/{theirs}/logs?stream=stdout")).content == b"log"


async def test_all_that_a_tenant_puts_in_redis_counts_and_is_given_back(cluster, admin, fleet, worker):
    async def grows(by, change):
        before = (await used(admin))[1]
        made = await change
        assert (await used(admin))[1] - before > by
        return made

    text = "x" * 50_000
    job = await grows(2 * len(text), admin.submit(command=text))
    attempt = await worker.claim(job)
    await grows(len(text), attempt.write(text.encode()))
    await attempt.end()
    box = await grows(len(text), admin.json("POST", "/v1/sandboxes", json={"env": {"A": text}}))
    await grows(4000, admin.json("PUT", "/v1/secrets/KEY", json={"value": text[:4000]}))
    token = await grows(500, admin.json("POST", "/v1/tokens", json={"note": text[:256]}))
    await grows(500, admin.json("POST", "/v1/batches", json={"name": "named"}))
    await grows(len(text), fleet.ledger.audit.note("acme", "an.event", "subject", "actor", text=text))
    await worker.build(admin, "app")
    assert charged(cluster) == {"job", "token", "batch", "snapshot"}

    for path in (f"sandboxes/{box['id']}", "secrets/KEY", f"tokens/{token['id']}", "templates/app"):
        assert (await admin.delete(f"/v1/{path}")).is_success
    await admin.json("POST", "/v1/prune", json={"older_than": 0})
    await admin.json("POST", "/v1/tokens", json={"expires": "1ms"})
    await retention(fleet).clean()
    await fleet.trail.seal("acme")
    await fleet.ledger.accounts.collect()
    assert charged(cluster) == {"token"}
    assert (await used(admin))[1] < 1000


async def test_past_max_stored_only_that_tenant_is_refused_and_its_queue_waits(connect, fleet, worker):
    api, rival = await connect("acme", max_stored="1M"), await connect("rival")
    first = await api.submit(after="freeze")
    attempt = await worker.claim(first)
    waiting = [await api.submit(**{"from": first}, idempotency_key=str(n)) for n in range(3)]
    await fleet.ledger.snapshots.publish(
        first, attempt.claim.token, fleet.ledger.snapshots.new_id(), "0" * 64, []
    )
    await attempt.end(artifacts={"out": bytes(MIB)})

    async def blocked():
        return all(["`max_stored`" in (await api.job(job))["waiting"] for job in waiting])

    await eventually(blocked)
    upload = f"/v1/uploads/{hashlib.sha256(b'x').hexdigest()}"
    for method, path, request in (
        ("POST", "/v1/jobs", {"json": {"command": "true"}}),
        ("POST", "/v1/sandboxes", {"json": {}}),
        ("PUT", upload, {"content": b"x"}),
    ):
        detail = await api.refusal(413, method, path, **request)
        assert "tenant acme uses 1M of its quota of 1M (`max_stored`)" in detail
        assert "sandfleet prune" in detail
    await worker.run(await rival.submit(), artifacts={"out": bytes(2 * MIB)})
    assert await api.submit(**{"from": first}, idempotency_key="0") == waiting[0]
    assert (await api.get(f"/v1/jobs/{first}/artifacts/out")).content == bytes(MIB)
    assert (await api.json("POST", f"/v1/jobs/{waiting.pop()}/cancel"))["state"] == "cancelled"
    assert [await worker.try_claim(job, 1) for job in waiting] == [None, None]

    assert (await api.delete(f"/v1/jobs/{first}")).status_code == 204
    for job in waiting:
        await worker.run(job)


async def test_a_sandbox_freezes_and_wakes_past_max_stored_but_takes_no_snapshot(connect, fleet, worker):
    api, ledger = await connect("acme"), fleet.ledger
    box = (await api.json("POST", "/v1/sandboxes", json={}))["id"]
    token = (await worker.claim(box)).claim.token
    await ledger.sandboxes.go_live(box, token, "boot")
    await connect("acme", max_stored=0, max_ledger=0)
    assert "`max_stored`" in await api.refusal(413, "POST", f"/v1/sandboxes/{box}/snapshot")

    await ledger.parts.complete(NewPart("1" * 64, "acme"), "a part", 700)
    assert (
        await ledger.snapshots.publish(box, token, ledger.snapshots.new_id(), "1" * 64, ["1" * 64])
        == "published"
    )
    assert await ledger.sandboxes.mark_frozen(box, token, again=True)
    assert (await used(api))[0] == 700
    assert (await worker.claim(box)).claim.origin


@pytest.mark.parametrize("action", ["snapshot", "fork"])
@pytest.mark.parametrize(
    ("rules", "status", "says"),
    [
        ({"max_stored": 0}, 413, "`max_stored`"),
        ({"max_snapshots": 0}, 403, "0 snapshots of its quota"),
        ({"max_snapshot_size": 0}, 403, "fill its quota"),
    ],
)
async def test_a_snapshot_that_cannot_fit_is_refused_before_its_sandbox_runs(
    connect, action, rules, status, says
):
    api = await connect("acme")
    box = (await api.json("POST", "/v1/sandboxes", json={}))["id"]
    await connect("acme", **rules)
    assert says in await api.refusal(status, "POST", f"/v1/sandboxes/{box}/{action}")


async def test_a_sandbox_that_was_born_frozen_wakes_past_max_stored(connect, fleet, worker):
    api, ledger = await connect("acme"), fleet.ledger
    attempt, snapshot = await worker.claim(job := await api.submit(after="freeze")), ledger.snapshots.new_id()
    await ledger.snapshots.publish(job, attempt.claim.token, snapshot, "0" * 64, [])
    await attempt.end()
    await connect("acme", max_cpus=1)
    await worker.claim(await api.submit())  # which leaves no room
    box = (await api.json("POST", "/v1/sandboxes", json={"from": snapshot}))["id"]
    await ledger.sandboxes.freeze_queued(box)
    await connect("acme", max_stored=0)
    frozen = await fleet.records.get("acme", box, "sandbox")
    assert frozen.state == "frozen"
    await ledger.sandboxes.wake(frozen)
    assert (await worker.claim(box)).claim.origin


async def test_uploads_at_once_cannot_pass_max_stored_together(cluster, connect, fleet):
    api = await connect("acme", max_stored="1M")
    bodies = [os.urandom(400_000) for _ in range(5)]
    sent = (api.put(f"/v1/uploads/{hashlib.sha256(body).hexdigest()}", content=body) for body in bodies)
    assert sorted(answer.status_code for answer in await asyncio.gather(*sent)) == [200, 200, 413, 413, 413]
    assert await check_stored(api, fleet) == 800_000


async def test_past_max_ledger_a_submit_waits_only_if_jobs_fill_it(connect, fleet):
    api, rival = await connect("acme", max_ledger="1M"), await connect("rival")
    jobs = [await api.submit(**LARGE) for _ in range(4)]
    assert "(`max_ledger`)" in await api.refusal(429, "POST", "/v1/jobs", json=LARGE)
    await rival.submit(**LARGE)
    for job in jobs:
        await api.json("POST", f"/v1/jobs/{job}/cancel")
    await retention(fleet).clean()
    assert (await api.job(jobs[0]))["state"] == "cancelled"

    box = {"env": {"A": "x" * 100_000}}
    while (await api.post("/v1/sandboxes", json=box)).is_success:
        assert (await used(api))[1] < 1.1 * MIB
    assert "destroy sandboxes" in await api.refusal(413, "POST", "/v1/jobs", json=LARGE)


async def test_past_max_ledger_nothing_new_is_taken_but_access_can_be_mended(admin, connect, operator):
    secret = {"json": {"value": "a value"}}
    await admin.json("PUT", "/v1/secrets/OLD", **secret)
    await connect("acme", max_ledger=0)
    for method, path, request in (
        ("PUT", "/v1/secrets/NEW", secret),
        ("POST", "/v1/tokens", {"json": {}}),
        ("POST", "/v1/batches", {"json": {}}),
        ("PUT", f"/v1/uploads/{hashlib.sha256(b'x').hexdigest()}", {"content": b"x"}),
    ):
        assert "`max_ledger`" in await admin.refusal(413, method, path, **request)
    await admin.json("PUT", "/v1/secrets/OLD", **secret)
    await operator.json("POST", "/v1/tokens", json={"tenant": "acme"})


async def test_a_trail_that_alone_passes_max_stored_slows_its_tenant_which_can_still_read(
    cluster, connect, operator, fleet, worker, tmp_path
):
    api = await connect("talkative", max_stored="1M")
    await worker.run(job := await api.submit(), artifacts={"out": b"data"})
    await fleet.ledger.accounts.count_audit("talkative", 0, 2 * MIB)
    await operator.json("PATCH", "/v1/tenants/talkative", json={"weight": 1})  # so that it is read now
    answers = await asyncio.gather(*(api.get(f"/v1/jobs/{job}/artifacts/out") for _ in range(100)))
    assert {answer.status_code for answer in answers} == {200, 429}
    assert all("audit trail" in answer.text for answer in answers if answer.status_code == 429)
    async with cluster.client(token=api.token.token, kind=AsyncClient) as client:
        assert await client.job(job).download(tmp_path) == [tmp_path / "out"]
        await client.job(job).remove()


@pytest.mark.parametrize("rule", ["max_stored", "max_ledger"])
async def test_the_scripts_apply_the_default_quotas_but_not_to_the_embedded_fleets_owner(
    cluster, operator, fleet, rule
):
    quota = getattr(TenantRules(), rule) * MIB
    with cluster.redis.client() as redis:
        redis.hset("sf:tenant:default", f"{rule.removeprefix('max_')}_bytes", quota - 100_000)
        await operator.submit()
        redis.hincrby("sf:tenant:default", f"{rule.removeprefix('max_')}_bytes", 100_000)
    assert rule in await operator.refusal(413, "POST", "/v1/jobs", json={"command": "true"})
    await fleet.ledger.tenants.mark_embedded()
    await operator.submit()


@pytest.mark.parametrize("rules", [{"max_stored": 0}, {"max_ledger": 0}, {"max_queued": 0}])
async def test_map_raises_at_a_quota_that_no_wait_frees(cluster, connect, rules):
    api = await connect("acme", **rules)
    async with cluster.client(token=api.token.token, kind=AsyncClient) as client:
        with pytest.raises(TooLarge, match=next(iter(rules))):
            await anext(client.map([{"command": "true"}]))


async def test_map_yields_what_ran_and_raises_when_the_rest_cannot_start(
    cluster, connect, worker, monkeypatch
):
    monkeypatch.setattr("sandfleet.batch_map.LONG_POLL", 0.05)
    api = await connect("acme", max_stored="1M")

    async def both():
        return (jobs := (await api.json("GET", "/v1/jobs"))["jobs"])[1:] and jobs[1]["id"]

    async with cluster.client(token=api.token.token, kind=AsyncClient) as client:
        results = client.map([{"command": "fills"}, {"command": "waits"}], concurrency=1)
        read_batch = client.batch

        async def end_the_first_just_before(batch_id):
            monkeypatch.setattr(client, "batch", read_batch)
            await worker.run(await eventually(both), artifacts={"out": bytes(MIB)})
            return await read_batch(batch_id)

        monkeypatch.setattr(client, "batch", end_the_first_just_before)
        assert (await anext(results)).state == "succeeded"
        with pytest.raises(TooLarge, match=r"cannot start.*max_stored"):
            await anext(results)


@pytest.mark.parametrize("kind", [Client, AsyncClient])
async def test_the_sdk_removes_and_prunes(cluster, connect, worker, tmp_path, kind):
    admin = await connect("acme", ["admin"], max_stored="1M")
    client = cluster.client(token=admin.token.token, kind=kind)
    (tmp_path / "large").write_bytes(bytes(2 * MIB))
    with pytest.raises(TooLarge, match="max_stored"):
        await call(client.submit, "true", inputs=[tmp_path / "large"])
    jobs = [await call(client.submit, "true") for _ in range(2)]
    with pytest.raises(Conflict, match="still queued"):
        await call(jobs[0].remove)
    for job in jobs:
        await worker.run(job.id)
    await call(jobs[0].remove)
    with pytest.raises(NotFound):
        await call(jobs[0].remove)
    assert (await call(client.prune, older_than=0)).jobs == 1
    await call(client.close)


async def test_the_commands_set_and_show_the_quotas_and_free_space(cluster, operator, worker):
    async def cli(*words):
        return (
            await asyncio.to_thread(cluster.cli, *words, token=operator.token.token, check=True)
        ).stdout.decode()

    jobs = [await operator.submit() for _ in range(2)]
    for job in jobs:
        await worker.run(job, artifacts={"out": bytes(MIB)})
    assert "2M/5G" in await cli("tenant", "set", "default", "--max-stored", "5G", "--private-packages", "npm")
    await cli("remove", jobs[0])
    shown = [line.split() for line in (await cli("tenant", "show", "default")).splitlines()]
    assert ["max_stored", "5G", "1M"] in shown
    assert ["private_packages", "npm", "-"] in shown
    assert json.loads(await cli("prune", "--older-than", "0", "--json"))["jobs"] == 1

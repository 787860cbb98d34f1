"""A restored ledger, beside an object store and workers that have gone on since its backup."""

import asyncio
import json
from contextlib import nullcontext
from dataclasses import replace

import pytest

from sandfleet import Conflict, HostError, NotFound, Unavailable
from sandfleet.models.audit import verify
from sandfleet.models.fleet import TenantRules
from sandfleet_store.backup import file, notes, restore, sweep
from sandfleet_store.backup.create import back_up, release
from sandfleet_store.ledger import Ledger
from sandfleet_store.ledger.connection import new_id
from sandfleet_store.ledger.leases.rescues import SandboxRun
from sandfleet_store.ledger.storage.parts import NewPart
from sandfleet_store.runtime.aio import background
from tests.support.backups import KEY, problems, restored
from tests.support.interruptions import Interrupted, allow_interruptions
from tests.support.ledger import HOUR, join, submit
from tests.support.ledger_bench import Bench
from tests.support.stand_in import retention
from tests.support.usage import backdate, reading, totals


@pytest.fixture
def lose_redis(fleet, redis, tmp_path):
    """And restore that backup, after which the fleet's workers join again."""

    async def lose(name="backup", rejoin=True):
        redis.flushall()
        async with restored(tmp_path / name, fleet.backends.settings):
            pass
        if rejoin:
            fleet.leases["first"] = await join(fleet.ledger, "first", compat="x")

    return lose


async def events(fleet, tenant="a"):
    head = await fleet.backends.trail.seal(tenant)
    lines = b"".join([each async for each in fleet.backends.trail.read(tenant)]).splitlines()
    verify(lines, head)
    return [json.loads(line) for line in lines]


async def test_a_running_job_runs_again_and_its_old_attempt_can_write_nothing(fleet, lose_redis, tmp_path):
    running = await fleet.begin()
    await running.write(b"before")
    job, token, lease = running.claim.job, running.claim.token, fleet.leases["first"]
    await back_up(fleet.backends, tmp_path / "backup", HOUR)
    await running.write(b", and after")
    await running.end()
    await retention(fleet.backends, archive_after=0).archive()

    await lose_redis(rejoin=False)
    assert await fleet.ledger.workers.renew("first", lease) is None
    assert await fleet.ledger.attempts.append_log(job, token, 0, 0, b"late") is None
    record = await fleet.backends.records.get("a", job)
    assert (record.state, record.ended(1).reason) == ("queued", "the fleet was restored from a backup")
    assert b"".join([each async for each in fleet.backends.records.log(record, 1, 0)]).endswith(b"before")


@pytest.mark.parametrize("is_archived", [False, True])
async def test_a_job_that_runs_again_does_not_expire_by_its_undone_end(
    fleet, lose_redis, tmp_path, is_archived
):
    job = await submit(fleet.ledger, "a")
    made = await back_up(fleet.backends, tmp_path / "backup", HOUR)
    await fleet.job(job, b"undone")
    await retention(fleet.backends, archive_after=0).archive()
    [undone] = fleet.files("expiry")

    await lose_redis()
    await fleet.ledger.backups.keep(made.id, None)
    await fleet.job(job, b"again")
    if is_archived:
        await retention(fleet.backends, archive_after=0).archive()
    assert await retention(fleet.backends)._delete_list(undone)
    record = await fleet.backends.records.get("a", job)
    assert (record.status().stdout, undone in fleet.files(), await problems(fleet.backends)) == (
        "again",
        False,
        {},
    )


@pytest.mark.parametrize("stored", ["none", "some", "all and more"])
async def test_the_audit_trail_keeps_what_was_stored_since_and_has_each_event_once(
    fleet, lose_redis, tmp_path, monkeypatch, stored
):
    async def note(*subjects):
        for subject in subjects:
            await fleet.ledger.audit.note("a", "secret.set", subject, "test")

    await note("sealed")
    await fleet.backends.trail.seal("a")
    await note("one", "two", "three")
    await back_up(fleet.backends, tmp_path / "backup", HOUR)
    await note("later")
    monkeypatch.setattr("sandfleet_store.audit.trail._PART", 2)
    if stored != "none":
        await fleet.backends.trail.seal("a")
    if stored == "some":
        await fleet.store.delete(max(fleet.files("audit")))

    await lose_redis()
    await note("new")
    later = ["later"] if stored == "all and more" else []
    assert [each["subject"] for each in await events(fleet)] == [
        "sealed",
        "one",
        "two",
        "three",
        *later,
        "a",
        "new",
    ]
    assert (await events(fleet))[-2]["event"] == "fleet.restored"
    assert await problems(fleet.backends) == {}


async def make_tenant(fleet, secret):
    await fleet.ledger.tenants.put("later", TenantRules())
    await fleet.ledger.audit.note("later", "secret.set", secret, "test")
    return [each["subject"] for each in await events(fleet, "later")]


async def test_two_tenants_of_one_name_never_read_each_others_events(fleet, lose_redis, tmp_path):
    await back_up(fleet.backends, tmp_path / "without", HOUR)
    await make_tenant(fleet, "FIRST")
    await back_up(fleet.backends, tmp_path / "with", HOUR)

    await lose_redis("without")
    assert (await make_tenant(fleet, "SECOND"), await problems(fleet.backends)) == (["SECOND"], {})
    await fleet.backends.trail.recount("later")
    own = await fleet.store.stat(max(fleet.files("audit/later")))
    assert (await fleet.ledger.tenants.known("later")).audit_bytes == own.size

    await lose_redis("with")
    assert [each["subject"] for each in await events(fleet, "later")] == ["FIRST", "later"]
    assert await problems(fleet.backends) == {}


@pytest.mark.parametrize(("keep_audit", "left"), [(HOUR, 1), (0, 0)])
async def test_the_events_of_a_tenant_that_is_gone_expire_like_others(
    fleet, lose_redis, tmp_path, monkeypatch, keep_audit, left
):
    made = await back_up(fleet.backends, tmp_path / "backup", HOUR)
    await make_tenant(fleet, "FIRST")

    await lose_redis()
    await fleet.ledger.backups.keep(made.id, None)
    monkeypatch.setattr(sweep, "GRACE", 0)
    settings = fleet.backends.settings.model_copy(update={"keep_audit": keep_audit})
    await sweep.sweep(replace(fleet.backends, settings=settings))
    await retention(fleet.backends).collect_uploads()
    assert len(fleet.files("audit/later")) == left


async def test_what_a_worker_has_kept_reaches_no_later_tenant_of_the_name(fleet, lose_redis, tmp_path):
    await back_up(fleet.backends, tmp_path / "backup", HOUR)
    await asyncio.sleep(0.002)  # so that the id's time differs from the backup's
    box, found = new_id("sbx"), {}

    await lose_redis()
    await make_tenant(fleet, "SECOND")
    for tenant in ("a", "later"):
        await fleet.ledger.audit.note_all(tenant, [{"event": "network.denied", "subject": box, "late": True}])
        run = SandboxRun(box, "token", tenant, "w", "", "[]", "{}", 1000, new_id("snap"))
        is_noted = box in [each["subject"] for each in await events(fleet, tenant)]
        found[tenant] = is_noted, await fleet.ledger.rescues.report(run, was_live=True)
    assert found == {"a": (True, "unknown"), "later": (False, "done")}


@pytest.mark.full
async def test_a_later_tenant_of_the_name_has_no_job_upload_chunk_or_usage_of_the_first(
    fleet, lose_redis, redis, tmp_path
):
    redis.delete("sf:tenant:a")
    redis.srem("sf:tenants", "a")
    await back_up(fleet.backends, tmp_path / "backup", HOUR)
    await fleet.ledger.tenants.put("a", TenantRules())
    await fleet.version("a", fleet.content())
    job, sha256, chunks = await fleet.job(), await fleet.upload(b"input"), redis.hkeys("sf:chunks")
    await use_for_days(fleet, redis, 1000)
    await retention(fleet.backends, archive_after=0).clean()
    assert all(fleet.files(folder) for folder in ("jobs", "parts", "uploads", "usage"))

    await lose_redis()
    await fleet.ledger.tenants.put("a", TenantRules())
    with pytest.raises(NotFound):
        await fleet.backends.records.get("a", job)
    assert await fleet.ledger.uploads.keep("a", sha256) is None
    assert set(await fleet.ledger.parts.locate([each.decode() for each in chunks])) == {None}
    assert await totals(fleet.backends.usage, "day", tenant="a") == {}


async def test_what_was_written_since_is_hidden_and_collected_unless_a_newer_backup_keeps_it(
    fleet, lose_redis, tmp_path, monkeypatch
):
    async def work(word):
        await fleet.version("a", fleet.content())
        await fleet.upload(word)
        job = await fleet.job()
        await retention(fleet.backends, archive_after=0).archive()
        return job, fleet.files("parts", "uploads", "jobs")

    async def collect():
        await sweep.sweep(fleet.backends)
        await retention(fleet.backends).clean()
        return fleet.files("parts", "uploads", "jobs")

    old_job, of_first = await work(b"first")
    first = await back_up(fleet.backends, tmp_path / "first.zip", HOUR)
    undone, of_second = await work(b"second")
    second = await back_up(fleet.backends, tmp_path / "second.zip", HOUR)
    await fleet.upload(b"in no backup")

    await lose_redis("first.zip")
    monkeypatch.setattr(sweep, "GRACE", 0)
    with pytest.raises(NotFound):
        await fleet.backends.records.get("a", undone)
    assert await collect() == of_second

    await lose_redis("second.zip")
    assert (await problems(fleet.backends), (await fleet.backends.records.get("a", undone)).done) == (
        {},
        True,
    )

    await lose_redis("first.zip")
    for each in (first, second):
        await fleet.ledger.backups.keep(each.id, None)
    new_job, of_all = await work(b"new")
    assert await collect() == of_first | (of_all - of_second)
    assert all([(await fleet.backends.records.get("a", job)).done for job in (old_job, new_job)])
    assert (await problems(fleet.backends), await fleet.ledger.restores.is_unswept()) == ({}, False)


async def test_content_that_is_gone_with_an_expired_backup_is_stored_again(fleet, lose_redis, tmp_path):
    image, sha256 = fleet.content(), await fleet.upload(b"input")
    await fleet.version("a", image)
    await back_up(fleet.backends, tmp_path / "backup", HOUR)
    for folder in ("backups/", "parts/", "uploads/"):
        await fleet.store.delete_prefix(folder)

    await lose_redis()
    assert await fleet.ledger.uploads.keep("a", sha256) is None
    await fleet.upload(b"input")
    await fleet.version("a", image)
    assert (await fleet.ledger.uploads.keep("a", sha256), await problems(fleet.backends)) == (5, {})


async def test_a_backup_of_one_restored_fleet_stays_whole_when_another_is_restored(
    fleet, lose_redis, tmp_path
):
    await fleet.upload(b"input")
    first = await back_up(fleet.backends, tmp_path / "first.zip", HOUR)
    await fleet.prune("a")
    await back_up(fleet.backends, tmp_path / "without.zip", HOUR)
    await lose_redis("first.zip")
    await back_up(fleet.backends, tmp_path / "with.zip", HOUR)

    await lose_redis("without.zip")
    await release(fleet.backends, first.id)
    await retention(fleet.backends).clean()
    await lose_redis("with.zip")
    assert (len(fleet.files("uploads")), await problems(fleet.backends)) == (1, {})


async def use_for_days(fleet, redis, cpu_ms):
    """Rows of today, and of days that are over, whose segments stay open until they are stored."""
    claim = (attempt := await fleet.begin()).claim
    backdate(redis, claim.job, claim.token, 72)
    await fleet.ledger.meters.report(claim.job, claim.token, reading(cpu_ms=cpu_ms), last=True)
    await attempt.end()


async def test_a_restored_fleet_overwrites_no_usage_that_a_newer_backup_lists(
    fleet, lose_redis, redis, tmp_path
):
    usage = fleet.backends.usage

    async def cpu_ms():
        return {key: each.cpu_ms for key, each in (await totals(usage, "template", tenant="a")).items()}

    await use_for_days(fleet, redis, 1000)
    await back_up(fleet.backends, tmp_path / "first.zip", HOUR)
    await use_for_days(fleet, redis, 20_000)
    await usage.store_due("a")
    await back_up(fleet.backends, tmp_path / "second.zip", HOUR)

    await lose_redis("first.zip")
    await use_for_days(fleet, redis, 300_000)
    await usage.store_due("a")
    assert await cpu_ms() == {"base": 301_000}
    await lose_redis("second.zip")
    assert await cpu_ms() == {"base": 21_000}


async def test_usage_that_was_stored_since_is_collected(fleet, lose_redis, redis, tmp_path, monkeypatch):
    usage = fleet.backends.usage
    await use_for_days(fleet, redis, 1000)
    await usage.store_due("a")
    made, before = await back_up(fleet.backends, tmp_path / "backup", HOUR), fleet.files("usage")
    await use_for_days(fleet, redis, 1000)
    await usage.store_due("a")
    await fleet.store.put_bytes("usage/made-since/2027-01-01/20819-1-1.jsonl.gz", b"")

    await lose_redis()
    await fleet.ledger.backups.keep(made.id, None)
    monkeypatch.setattr(sweep, "GRACE", 0)
    await sweep.sweep(fleet.backends)
    await retention(fleet.backends).collect_uploads()
    assert fleet.files("usage") == before != set()


async def test_a_frozen_sandbox_stays_as_it_was_and_a_later_disk_becomes_a_snapshot(
    fleet, lose_redis, tmp_path
):
    ledger = fleet.ledger
    bench = Bench(ledger, await join(ledger, "w", compat="x"))
    box, token = await bench.sandbox()
    frozen = await bench.publish(box, token, "memory")
    await ledger.sandboxes.mark_frozen(box, token, again=False)
    await back_up(fleet.backends, tmp_path / "backup", HOUR)
    await ledger.sandboxes.wake(await bench.get(box), rescue_within=0)
    token = await bench.start(box)
    run = SandboxRun.of(await bench.get(box), token)
    await ledger.sandboxes.go_live(box, token, "restore")

    await lose_redis()
    assert await ledger.rescues.report(run, was_live=True) == "store"
    await ledger.parts.complete(NewPart("disk", "default"), await ledger.parts.begin("disk"), 1)
    await ledger.rescues.publish(run, "disk", ["disk"], "", "any")
    assert await ledger.rescues.report(run, was_live=True, stored=True) == "done"
    status = (await bench.get(box)).sandbox_status()
    assert (status.state, status.snapshot, status.rollback.rescued) == ("frozen", frozen, run.snapshot)


async def test_an_interrupted_restore_is_refused_by_all_until_it_is_run_again(
    fleet, server, redis, tmp_path, monkeypatch
):
    job = (await fleet.begin()).claim.job
    await fleet.backends.trail.seal("a")
    await back_up(fleet.backends, tmp_path / "backup", HOUR)
    allow_interruptions(monkeypatch)

    async def run():
        async with Ledger(server.url) as ledger:
            with file.reading(tmp_path / "backup") as backup:
                await ledger.restores.was_interrupted()
                await restore.restore(backup, KEY, ledger, fleet.store)

    redis.flushall()
    redis.set("theirs", "stays")
    halves = 0
    for point in range(1, 1000):
        await Interrupted({point: "kill"}).run(run())
        if redis.get("sf:format") == b"1":
            break
        if halves := halves + bool(redis.keys("sf:*")):
            with pytest.raises(HostError, match="only a part of a ledger"):
                await fleet.ledger.open()
            with pytest.raises(Unavailable, match="being restored"):
                await submit(fleet.ledger, "a")
    assert (halves > 5, redis.get("theirs")) == (True, b"stays")
    assert (await fleet.ledger.jobs.find("a", job)).state == "queued"
    assert [each["event"] for each in await events(fleet)].count("fleet.restored") == 1
    with pytest.raises(Conflict, match="holds a ledger already"):
        await run()


async def test_of_two_restores_at_once_only_the_later_goes_on(server, redis):
    async with Ledger(server.url) as first, Ledger(server.url) as second:
        await first.restores.begin()
        await second.restores.begin()
        with pytest.raises(Unavailable, match="another restore has taken over"):
            await first.restores.write([(b"SET", b"sf:a", b"1")])


async def test_a_store_that_a_fleet_still_uses_or_that_is_anothers_is_refused(fleet, tmp_path):
    fleet.backends = replace(
        fleet.backends, settings=fleet.backends.settings.model_copy(update={"retention_every": 0.05})
    )
    await back_up(fleet.backends, tmp_path / "backup", HOUR)
    with file.reading(tmp_path / "backup") as backup:
        async with background(retention(fleet.backends).run()):
            with pytest.raises(Conflict, match="still running"):
                await restore.check_store(backup, fleet.store, lambda _: None)
        note = await notes.noted_fleet(fleet.store)
        for change in ({"at": 0}, {"fleet": "another"}):
            note = note.model_copy(update=change)
            await fleet.store.put_bytes("backups/fleet.json", note.model_dump_json().encode())
            with nullcontext() if "at" in change else pytest.raises(Conflict, match="SANDFLEET_STORE_URL"):
                await restore.check_store(backup, fleet.store, pytest.fail)
    with pytest.raises(Conflict, match="not empty"):
        await restore.check_store_empty(fleet.store)

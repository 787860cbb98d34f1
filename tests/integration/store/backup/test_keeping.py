"""What a backup refers to stays in the store for its time, unseen and unpaid, and is then collected."""

import pytest

from sandfleet import Conflict, HostError, NotFound
from sandfleet.models.audit import verify
from sandfleet_scheduler.scheduling.removal import Pruner
from sandfleet_store.backup.create import back_up, release
from sandfleet_store.secrets.rotation import rotate
from tests.support.backups import database, flip, problems, restored, settings_for
from tests.support.ledger import HOUR, submit
from tests.support.stand_in import retention
from tests.support.usage import backdate, reading

AT_ONCE = {"keep_parts": 0, "keep_uploads": 0}


async def clean(fleet, **settings):
    await retention(fleet.backends, **AT_ONCE | settings).clean()


async def test_all_that_is_removed_stays_until_the_backups_time_is_up(fleet, server, redis, tmp_path):
    version = await fleet.version("a", fleet.content())
    snapshot = await fleet.snapshot("a", version, fleet.content(), fleet.content())
    await fleet.upload(b"input")
    archived = await fleet.job()
    await retention(fleet.backends, archive_after=0).archive()
    job = await fleet.job()
    await fleet.backends.trail.seal("a")
    made, before = await back_up(fleet.backends, tmp_path / "backup", HOUR), fleet.files()

    await fleet.remove(version)
    await fleet.remove(snapshot)
    await Pruner(fleet.backends, "a", "test").remove_job(job)
    await clean(fleet, keep_jobs=-1, keep_audit=-1)
    assert fleet.files() >= before
    for each in (job, archived):
        with pytest.raises(NotFound):
            await fleet.backends.records.get("a", each)
    head = await fleet.backends.trail.seal("a")
    lines = b"".join([each async for each in fleet.backends.trail.read("a")]).splitlines()
    assert verify(lines, head).first == head.first > 1
    tenant = await fleet.ledger.tenants.known("a")
    assert (await fleet.ledger.accounts.space("a")).stored == tenant.audit_bytes
    assert await problems(fleet.backends) == {}

    async with restored(tmp_path / "backup", settings_for(database(server, 1), tmp_path / "store")) as back:
        assert await problems(back) == {}
        assert [(await back.records.get("a", each)).archived for each in (job, archived)] == [False, True]

    redis.zadd("sf:backups", {made.id: 1})
    await clean(fleet, keep_audit=-1)
    assert fleet.files() & before == {"backups/fleet.json"}
    assert (fleet.files("jobs", "expiry"), redis.exists("sf:deferred", "sf:garbage", "sf:backups")) == (
        set(),
        0,
    )


async def test_an_object_stays_only_for_the_backups_that_were_taken_while_it_was_there(fleet, tmp_path):
    async def upload(data):
        before = fleet.files("uploads")
        await fleet.upload(data)
        return fleet.files("uploads") - before

    in_both = await upload(b"first")
    first = await back_up(fleet.backends, tmp_path / "first.zip", HOUR)
    in_second = await upload(b"second")
    second = await back_up(fleet.backends, tmp_path / "second.zip", HOUR)
    await upload(b"in none")
    await clean(fleet)
    assert fleet.files("uploads") == in_both | in_second

    await back_up(fleet.backends, tmp_path / "later", HOUR)
    await release(fleet.backends, second.id)
    await clean(fleet)
    assert fleet.files("uploads") == in_both
    await release(fleet.backends, first.id)
    await clean(fleet)
    assert fleet.files("uploads") == set()
    with pytest.raises(NotFound, match="keeps no backup"):
        await release(fleet.backends, first.id)


async def test_an_expired_job_that_another_reads_stays_readable_and_its_neighbours_do_not(fleet, tmp_path):
    parent, other = await fleet.job(), await fleet.job()
    await submit(fleet.ledger, "a", inputs=[{"source": f"job://{parent}/out", "path": "in"}])
    await retention(fleet.backends, archive_after=0).archive()
    await back_up(fleet.backends, tmp_path / "backup", HOUR)
    before = fleet.files("jobs")
    await clean(fleet, keep_jobs=-1)
    assert fleet.files("jobs") == before
    assert (await fleet.backends.records.get("a", parent)).archived
    with pytest.raises(NotFound):
        await fleet.backends.records.get("a", other)


async def test_a_rotation_leaves_the_old_objects_to_a_backup_until_that_is_released(fleet, server, tmp_path):
    await fleet.version("a", fleet.content())
    made, old = await back_up(fleet.backends, tmp_path / "backup", HOUR), fleet.files("parts")
    for _ in range(2):
        done = await rotate(fleet.backends)
        assert (done.parts, done.in_backups, done.damaged) == (len(old), len(old), [])
    assert len(fleet.files("parts")) == 2 * len(old)
    async with restored(tmp_path / "backup", settings_for(database(server, 1), tmp_path / "store")) as back:
        assert await problems(back) == {}

    await release(fleet.backends, made.id)
    await clean(fleet)
    assert (len(fleet.files("parts")), fleet.files("parts") & old) == (len(old), set())
    assert await problems(fleet.backends) == {}


async def test_a_backup_that_fails_keeps_nothing(fleet, redis, tmp_path):
    redis.xadd("sf:not-ours", {"a": 1})
    with pytest.raises(HostError, match="is a stream"):
        await back_up(fleet.backends, tmp_path / "backup", HOUR)
    assert (await fleet.ledger.backups.kept(), redis.exists("sf:copying", "sf:undo")) == ([], 0)
    assert not (tmp_path / "backup").exists()


async def test_stored_usage_is_kept_and_verified(fleet, redis, server, tmp_path):
    claim, usage = (await fleet.begin()).claim, fleet.backends.usage
    backdate(redis, claim.job, claim.token, 72)
    await fleet.ledger.meters.report(claim.job, claim.token, reading(cpu_ms=10**6), last=True)
    await usage.store_due("a")
    changed, deleted, *_ = keys = await usage.objects("a")
    await back_up(fleet.backends, tmp_path / "backup", HOUR)
    await usage.expire("a", -2 * 86400)
    assert (await usage.objects("a"), fleet.files("usage")) == ([], set(keys))

    flip(tmp_path / "store" / changed, -6)
    await fleet.store.delete(deleted)
    async with restored(tmp_path / "backup", settings_for(database(server, 1), tmp_path / "store")) as back:
        assert await problems(back) == {("usage", changed): {"damaged"}, ("usage", deleted): {"missing"}}


@pytest.mark.parametrize(
    "theirs", [{"parts/theirs-0123456789ab": b"x"}, {"backups/fleet.json": b'{"fleet":"b","at":0,"every":1}'}]
)
async def test_a_backup_leaves_no_note_in_another_fleets_store(fleet, tmp_path, theirs):
    for key, content in theirs.items():
        await fleet.store.put_bytes(key, content)
    with pytest.raises(Conflict, match="another fleet's"):
        await back_up(fleet.backends, tmp_path / "backup", HOUR)
    assert (fleet.files(), await fleet.ledger.backups.any_taken()) == (set(theirs), False)
    await fleet.version("a", fleet.content(1))
    assert (await back_up(fleet.backends, tmp_path / "backup", HOUR)).kept_until

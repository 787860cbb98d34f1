"""Who may save a volume, and what each attempt mounts."""

import pytest

from sandfleet.errors import Conflict, NotFound
from sandfleet.models.fleet import TenantRules
from sandfleet_store.ledger.leases.attempts import FAULT, Outcome
from tests.support.ledger import HOUR, submit


def mount(name="data", mode="exclusive", **more):
    return [{"name": name, "path": "/data", "mode": mode, **more}]


async def saved(bench, content, volumes, state="succeeded"):
    job = await submit(bench.ledger, volumes=volumes)
    await bench.stage(job, token := await bench.start(job), **{volumes[0]["name"]: content})
    await bench.ledger.attempts.commit(job, token, Outcome(state))


async def seen(bench, volumes):
    """The content that a new job would mount."""
    job = await submit(bench.ledger, volumes=volumes)
    claim = await bench.claim(job)
    await bench.ledger.attempts.commit(job, claim.token, Outcome("succeeded"))
    version = claim.volumes.get(volumes[0]["name"])
    return version and bench.content(version.document)


async def test_only_the_attempt_that_gives_the_result_saves_and_not_before_that_result(bench):
    ledger = bench.ledger
    job = await submit(ledger, volumes=mount(), retries=1)
    for content, outcome in (("lost", Outcome(FAULT, "lost")), ("retried", Outcome("failed", exit_code=1))):
        await bench.stage(job, stale := await bench.start(job), data=content)
        await ledger.attempts.commit(job, stale, outcome)
    await bench.stage(job, token := await bench.start(job), data="last")
    assert await bench.stage(job, stale, data="stale") == "fenced"
    assert await seen(bench, mount(mode="read_only")) is None
    await ledger.attempts.commit(job, token, Outcome("failed", exit_code=1))
    assert await seen(bench, mount(mode="read_only")) == "last"
    assert await bench.stored("lost", "retried", "stale", "last") == ["last"]


async def test_a_job_that_is_cancelled_after_staging_saves_nothing(bench):
    await saved(bench, "staged", mount(), "cancelled")
    assert await seen(bench, mount()) is None


async def test_a_reader_keeps_its_version_while_the_volume_is_saved_and_removed(bench):
    ledger = bench.ledger
    await saved(bench, "one", mount())
    token = await bench.start(reader := await submit(ledger, volumes=mount(mode="read_only")))
    await saved(bench, "two", mount())
    assert (await bench.tenant()).snapshot_bytes == 200
    await ledger.volumes.remove("default", "data", "somebody")
    assert await bench.stored("one", "two") == ["one"]
    await ledger.attempts.commit(reader, token, Outcome("succeeded"))
    assert (await bench.stored("one"), (await bench.tenant()).snapshot_bytes) == ([], 0)


async def test_a_cache_is_saved_only_on_success_and_a_new_one_starts_from_the_newest_fallback(bench, redis):
    for name, state in (
        ("npm-b", "succeeded"),
        ("npm-a", "succeeded"),
        ("npm-c", "failed"),
        ("pip", "succeeded"),
    ):
        await saved(bench, name, mount(name, "cache"), state)
    redis.hincrby("sf:volume:default:npm-b", "saved", -1000)
    await saved(bench, "durable", mount("npm-durable"))
    assert await seen(bench, mount("npm-c", "cache")) is None
    assert await seen(bench, mount("npm-c", "cache", fallback="npm-")) == "npm-a"
    assert await seen(bench, mount("npm-b", "cache", fallback="npm-")) == "npm-b"


async def test_a_cache_and_a_durable_volume_cannot_overwrite_each_other(bench):
    ledger = bench.ledger
    early = await submit(ledger, volumes=mount(mode="cache"))
    await saved(bench, "durable", mount())
    await saved(bench, "cached", mount("cache", "cache"))
    await bench.stage(early, token := await bench.start(early), data="late")
    await ledger.attempts.commit(early, token, Outcome("succeeded"))
    assert await seen(bench, mount(mode="cache", save=False)) == "durable"
    for volumes in (mount(mode="cache"), mount("cache")):
        with pytest.raises(Conflict):
            await submit(ledger, volumes=volumes)
    with pytest.raises(NotFound, match="no volume absent"):
        await submit(ledger, volumes=mount("absent", "read_only"))


async def test_a_job_that_still_waits_for_something_else_keeps_nobody_from_a_volume(bench):
    ledger = bench.ledger
    child = await submit(ledger, volumes=mount(), needs=[parent := await submit(ledger)])
    holder = await submit(ledger, volumes=mount())
    await bench.end(parent, "succeeded")
    assert await bench.ready(child, holder) == [holder]
    with pytest.raises(Conflict, match=f"held by {holder}"):
        await ledger.volumes.remove("default", "data", "somebody")
    await bench.end(holder, "succeeded")
    assert await bench.ready(child) == [child]


async def test_a_sandbox_holds_its_volume_while_frozen_and_saves_it_with_each_freeze_and_its_end(bench):
    ledger = bench.ledger
    box, token = await bench.sandbox(volumes=mount())
    job = await submit(ledger, volumes=mount())
    await bench.stage(box, token, data="frozen")
    await bench.publish(box, token, "memory")
    await ledger.sandboxes.mark_frozen(box, token, again=False)
    assert (await seen(bench, mount(mode="read_only")), await bench.ready(job)) == ("frozen", [])
    await ledger.sandboxes.wake(await bench.get(box))
    token = await bench.live(box)
    await ledger.jobs.cancel("default", box, "destroyed")
    await bench.stage(box, token, data="last")
    await ledger.attempts.commit(box, token, Outcome("cancelled"))
    assert (await bench.get(box)).reason == "destroyed"
    assert bench.content((await bench.claim(job)).volumes["data"].document) == "last"
    assert await bench.stored("memory", "frozen") == []


async def test_a_sandbox_that_ends_without_saving_says_so_and_leaves_its_last_snapshot(bench):
    ledger = bench.ledger
    box, token = await bench.sandbox(volumes=mount())
    await ledger.volumes.note_failure(box, token, "too large")
    snapshot = await bench.publish(box, token, "memory")
    await ledger.sandboxes.mark_frozen(box, token, again=False)
    assert (await bench.get(box)).reason.endswith("was not saved: too large")
    await ledger.jobs.cancel("default", box)
    assert (
        f"was not saved (too large), and its last snapshot {snapshot} is kept"
        in (await bench.get(box)).reason
    )
    assert await bench.stored("memory") == ["memory"]


async def test_caches_are_evicted_when_unused_or_in_the_way_and_durable_volumes_never(bench, redis):
    ledger, names = bench.ledger, ["durable", "old", "older", "new"]
    for name in names:
        await saved(bench, name, mount(name, "exclusive" if name == "durable" else "cache"))

    async def left():
        return set(await ledger.volumes.read("default", names))

    redis.zadd("sf:caches:default", {"older": 0})
    redis.zincrby("sf:caches:default", -1000, "old")
    while await ledger.volumes.evict("default", HOUR):
        pass
    assert await left() == {"durable", "old", "new"}
    await ledger.tenants.put("default", TenantRules(max_stored=1))
    redis.hset("sf:tenant:default", "stored_bytes", 2**20)
    for expected in ({"durable", "new"}, {"durable"}, {"durable"}):
        await ledger.volumes.evict("default", HOUR)
        assert await left() == expected

"""A paused sandbox: its worker freezes it, only its `resume` wakes it, and it is kept for a stated time."""

import pytest

from sandfleet.models.fleet import TenantRules
from sandfleet.models.sandboxes import SandboxSpec
from sandfleet_store.ledger.jobs.sandboxes import ChangeRequest, ResetStart
from sandfleet_store.ledger.jobs.submission import Submission, SubmitSettings

HOUR = 3600


async def freeze(bench, box, token, *, again=False):
    await bench.publish(box, token, token)
    assert await bench.ledger.sandboxes.mark_frozen(box, token, again=again)


async def expire(bench, box, keep=HOUR):
    assert await bench.ledger.sandboxes.extend(box, 0)
    await bench.ledger.sandboxes.end_lifetimes(keep)
    return await bench.get(box)


async def test_its_worker_is_told_and_a_running_command_does_not_move_it(bench):
    sandboxes = bench.ledger.sandboxes
    box, token = await bench.sandbox(lifetime=60)
    await sandboxes.pause(box, 5 * HOUR, "test")
    assert (await bench.ledger.workers.renew("w", bench.lease)).attempts[token].preempt
    await freeze(bench, box, token, again=True)
    await sandboxes.wake(await bench.get(box))
    assert not await sandboxes.extend(box, 60)
    status = (await bench.get(box)).sandbox_status()
    assert (status.state, status.paused) == ("frozen", "memory")
    assert round((status.expires_at - status.created_at).total_seconds() / HOUR) == 5


@pytest.mark.parametrize("disk_only", [False, True])
async def test_after_its_pause_any_use_wakes_it_as_was_asked(bench, redis, disk_only):
    sandboxes = bench.ledger.sandboxes
    box, token = await bench.sandbox()
    assert not await sandboxes.extend(box, 60, unpause="test")
    await sandboxes.pause(box, HOUR, "test", disk_only=disk_only)
    await freeze(bench, box, token)
    assert await sandboxes.extend(box, 60, unpause="test")
    for boots in (disk_only, False):
        await sandboxes.wake(await bench.get(box))
        assert redis.hexists(f"sf:job:{box}", "disk_only") == boots
        await freeze(bench, box, await bench.live(box))


async def test_one_that_waits_for_room_to_resume_gives_up_its_place(bench):
    box, token = await bench.sandbox()
    await freeze(bench, box, token)
    await bench.ledger.sandboxes.wake(await bench.get(box))
    await bench.ledger.sandboxes.pause(box, HOUR, "test")
    assert ((await bench.get(box)).state, (await bench.tenant()).queued) == ("frozen", 0)


@pytest.mark.parametrize(
    ("on_expiry", "paused"), [("destroy", None), ("pause", "memory"), ("pause-disk-only", "disk")]
)
async def test_the_end_of_its_lifetime_does_what_was_asked(bench, on_expiry, paused):
    record = await expire(bench, (await bench.sandbox(on_expiry=on_expiry))[0])
    assert (record.paused, bool(record.cancel)) == (paused, not paused)


async def test_a_pause_ends_with_its_retention(bench):
    box, token = await bench.sandbox(on_expiry="pause")
    await freeze(bench, box, token)
    assert (await expire(bench, box, keep=0)).paused
    await bench.ledger.sandboxes.end_lifetimes()
    status = (await bench.get(box)).sandbox_status()
    assert (status.state, status.paused, status.reason) == ("destroyed", None, "it was paused for too long")


async def test_no_pause_outlasts_a_policys_lifetime(bench):
    box, _ = await bench.sandbox(on_expiry="pause")
    await bench.ledger.tenants.put("default", TenantRules(policy={"lifetime": 2 * HOUR}))
    status = (await expire(bench, box, keep=9 * HOUR)).sandbox_status()
    assert (status.expires_at - status.created_at).total_seconds() == 2 * HOUR


async def test_one_that_never_ran_has_nothing_to_keep(bench):
    spec = SandboxSpec(on_expiry="pause")
    made = await bench.ledger.jobs.enter("default", Submission(spec, "base@1"), SubmitSettings())
    assert (await expire(bench, made.id)).done


async def resuming(bench, lifetime, *, disk_only=False):
    """A sandbox that was paused, and now waits for room."""
    box, token = await bench.sandbox()
    await bench.ledger.sandboxes.pause(box, HOUR, "test", disk_only=disk_only)
    await freeze(bench, box, token)
    assert await bench.ledger.sandboxes.extend(box, lifetime, unpause="test")
    await bench.ledger.sandboxes.wake(await bench.get(box))
    return box


@pytest.mark.parametrize("what", ["memory", "disk"])
async def test_a_resume_that_finds_no_room_in_its_lifetime_leaves_it_paused(bench, what):
    record = await expire(bench, await resuming(bench, 60, disk_only=what == "disk"))
    assert (record.state, record.paused, (await bench.tenant()).queued) == ("frozen", what, 0)


@pytest.mark.parametrize("answered", [False, True])
async def test_only_the_lifetime_of_a_resume_that_was_answered_destroys_it(bench, answered):
    await bench.live(box := await resuming(bench, 0))
    if answered:
        await bench.ledger.sandboxes.mark_resumed(box)
    await bench.ledger.sandboxes.end_lifetimes()
    record = await bench.get(box)
    assert (bool(record.cancel), bool(record.paused)) == (answered, not answered)


async def test_a_timeout_that_is_set_once_it_runs_again_destroys_it(bench):
    await bench.live(box := await resuming(bench, 60))
    assert (await expire(bench, box)).cancel


async def test_a_pause_that_never_froze_it_does_not_cost_its_memory_later(bench, redis):
    box, token = await bench.sandbox()
    await bench.ledger.sandboxes.pause(box, HOUR, "test", disk_only=True)
    assert await bench.ledger.sandboxes.extend(box, 60, unpause="test")
    await freeze(bench, box, token)
    await bench.ledger.sandboxes.wake(await bench.get(box))
    assert not redis.hexists(f"sf:job:{box}", "disk_only")


async def test_a_reset_that_a_pause_has_overtaken_is_stale(bench):
    box, _ = await bench.sandbox()
    seen = await bench.get(box)
    await bench.ledger.sandboxes.pause(box, HOUR, "test")
    start = ResetStart(None, False, seen.grant)
    assert await bench.ledger.sandboxes.reset(seen, start, ChangeRequest("test"), HOUR) == "stale"

"""What the ledger makes of the disk of a sandbox that was lost, and how long it keeps a sandbox."""

import json

import pytest

from sandfleet.models.fleet import TenantRules
from sandfleet.models.sandboxes import SandboxSpec
from sandfleet_store.ledger.connection import key
from sandfleet_store.ledger.jobs.sandboxes import ChangeRequest, ResetStart
from sandfleet_store.ledger.jobs.submission import Submission, SubmitSettings
from sandfleet_store.ledger.leases.attempts import FAULT, Outcome
from sandfleet_store.ledger.leases.rescues import SandboxRun
from sandfleet_store.ledger.scheduling.backlog import Choice
from sandfleet_store.ledger.scheduling.view import ResourceVector
from sandfleet_store.ledger.storage.costs import StorageCost
from sandfleet_store.ledger.storage.parts import NewPart
from sandfleet_store.policy import Grant
from tests.support.ledger import HOUR, join, start


class Box:
    """A sandbox with one freeze behind it, and its worker's side of a rescue."""

    def __init__(self, bench, id):
        self.bench, self.ledger, self.id = bench, bench.ledger, id

    async def status(self):
        return (await self.bench.get(self.id)).sandbox_status()

    async def wake(self, rescue_within=0.0):
        return await self.ledger.sandboxes.wake(await self.bench.get(self.id), rescue_within=rescue_within)

    async def claim(self):
        await self.wake()
        token = await self.bench.start(self.id)
        return SandboxRun.of(await self.bench.get(self.id), token)

    async def run(self):
        run = await self.claim()
        assert await self.ledger.sandboxes.go_live(self.id, run.token, "restore")
        return run

    async def freeze(self, run):
        await self.bench.publish(self.id, run.token, run.token)
        assert await self.ledger.sandboxes.mark_frozen(self.id, run.token, again=False)

    async def lose(self, run):
        await self.ledger.attempts.commit(self.id, run.token, Outcome(FAULT, "its VMM died"))

    async def report(self, run, was_live=True):
        return await self.ledger.rescues.report(run, was_live=was_live)

    async def rescue(self, run, compat=""):
        sha256 = run.token * 4
        await self.ledger.parts.complete(
            NewPart(sha256, "default"), await self.ledger.parts.begin(sha256), 100
        )
        for _ in range(2):  # as after a lost reply
            await self.ledger.rescues.publish(run, sha256, [sha256], compat, "any")
            assert await self.ledger.rescues.report(run, was_live=True, stored=True) == "done"

    async def listed(self, run):
        return (await self.ledger.snapshots.get("default", run.snapshot)).report(StorageCost(0, 0))

    async def fields(self, fields=None):
        """Read its record, or put an earlier one back as a failover of Redis does."""
        with self.ledger.connection.redis() as redis:
            if fields:
                await redis.delete(key("job", self.id))
                await redis.hset(key("job", self.id), mapping=fields)
            return await redis.hgetall(key("job", self.id))


@pytest.fixture
async def box(bench):
    made = await bench.ledger.jobs.enter("default", Submission(SandboxSpec(), "base@1"), SubmitSettings(0))
    box = Box(bench, made.id)
    await box.freeze(await box.run())
    return box


async def test_resume_waits_for_the_disk_and_then_boots_it_on_any_worker(box):
    run = await box.run()
    assert await box.report(run) == "wait"
    await box.lose(run)
    assert not await box.wake(HOUR)
    assert await box.report(run) == "store"
    await box.rescue(run)
    status = await box.status()
    assert (status.state, status.snapshot, status.waiting) == ("lost", run.snapshot, None)
    assert (await box.listed(run)).disk_only
    assert await box.wake(HOUR)
    [assignment] = await box.ledger.backlog.assign([Choice(box.id, "w")], HOUR)
    claim = await box.ledger.attempts.claim(box.id, assignment.attempt, box.bench.lease, "next")
    assert (claim.origin.disk_only, claim.origin.own) == (True, True)
    await box.ledger.sandboxes.go_live(box.id, "next", "boot")
    assert (await box.status()).rollback is None


@pytest.mark.parametrize("step", ["wake", "claim"])
async def test_a_disk_that_comes_before_an_older_snapshot_runs_takes_its_place(box, step):
    await box.lose(run := await box.run())
    later = await getattr(box, step)()
    assert await box.report(run) == "store"
    tenant = await box.bench.tenant()
    assert ((await box.status()).state, tenant.used, tenant.queued) == ("lost", ResourceVector(), 0)
    if step == "claim":
        assert not await box.ledger.sandboxes.go_live(box.id, later.token, "restore")
        assert await box.report(later, was_live=False) == "done"
    await box.rescue(run, compat="x")
    status = await box.status()
    assert (status.state, status.snapshot, status.reason) == ("frozen", run.snapshot, None)


async def test_a_rescued_disk_is_bound_by_what_its_sandbox_was_given(box):
    grant = Grant(secrets=["TOKEN"], held_by="job_1").model_dump_json()
    await box.fields(await box.fields() | {b"grant": grant})
    await box.lose(run := await box.run())
    await box.rescue(run)
    assert (await box.ledger.snapshots.get("default", run.snapshot)).grant.model_dump_json() == grant


async def test_a_disk_never_replaces_newer_work(box):
    older = (await box.status()).snapshot
    await box.lose(run := await box.run())
    await box.freeze(await box.run())
    newer = await box.status()
    assert (newer.rollback.snapshot, newer.rollback.cause) == (older, "its VMM died")
    assert f"went back to snapshot {older}" in newer.reason
    await box.rescue(run)
    status = await box.status()
    assert (status.state, status.snapshot, status.rollback.rescued) == (
        "frozen",
        newer.snapshot,
        run.snapshot,
    )
    await box.ledger.snapshots.collect(0, 0)
    assert (await box.listed(run)).expires_at


async def test_the_disk_of_a_frozen_or_a_destroyed_sandbox_is_not_wanted(box):
    await box.freeze(run := await box.run())
    assert await box.report(run) == "done"
    await box.lose(run := await box.run())
    await box.rescue(run)
    await box.ledger.jobs.cancel("default", box.id)
    await box.ledger.snapshots.collect(0, 0)
    assert await box.ledger.snapshots.find(run.snapshot) is None
    assert await box.report(run) == "done"


@pytest.mark.parametrize("lost_first", [True, False])
async def test_the_disk_of_a_sandbox_that_its_tenant_has_removed_does_not_come_back(box, lost_first):
    run = await box.run()
    if lost_first:
        await box.lose(run)
    await box.ledger.jobs.cancel("default", box.id)
    await box.lose(run)
    found = await box.ledger.jobs.read("default", [box.id], without=())
    assert await box.ledger.removal.remove(found[box.id], "test", keep_jobs=24 * HOUR)
    assert await box.report(run) == "done"
    with box.ledger.connection.redis() as redis:
        assert await redis.ttl(key("removed", box.id)) > 23 * HOUR


@pytest.mark.parametrize("ran_since", [False, True])
async def test_a_run_that_a_failover_has_forgotten_is_rescued(box, ran_since):
    before = await box.fields()
    await box.lose(run := await box.run())
    await box.fields(before)
    if ran_since:
        await box.freeze(await box.run())
    await box.rescue(run)
    status = await box.status()
    if ran_since:
        assert (status.state, status.rollback.rescued) == ("frozen", run.snapshot)
        assert status.snapshot != run.snapshot
    else:
        assert (status.state, status.snapshot, status.rollback) == ("lost", run.snapshot, None)


@pytest.mark.parametrize("saved_by", ["a freeze", "a rescue"])
async def test_a_saved_run_whose_disk_a_dead_worker_offers_much_later_is_no_rollback(box, saved_by):
    run = await box.run()
    if saved_by == "a freeze":
        await box.freeze(run)
    else:
        await box.lose(run)
        await box.rescue(run)
    lease = await join(box.ledger, "other", compat="x")
    for _ in range(20):
        await box.wake()
        token = await start(box.ledger, box.id, "other", lease)
        assert await box.ledger.sandboxes.go_live(box.id, token, "restore")
        await box.freeze(SandboxRun.of(await box.bench.get(box.id), token))
    assert await box.report(run) == "done"
    assert (await box.status()).rollback is None
    assert len(json.loads((await box.fields())[b"saved_runs"])) == 2


async def test_a_forgotten_run_that_had_gone_back_leaves_the_earlier_rescued_disk_a_snapshot(box):
    await box.lose(first := await box.run())
    before = await box.fields()
    await box.lose(second := await box.run())
    await box.fields(before)
    await box.rescue(first)
    await box.rescue(second)
    await box.ledger.snapshots.collect(0, 0)
    assert (await box.status()).snapshot == second.snapshot
    assert (await box.listed(first)).source == box.id


async def test_the_disk_of_a_sandbox_that_redis_has_forgotten_becomes_a_snapshot(box):
    run = await box.run()
    with box.ledger.connection.redis() as redis:
        await redis.delete(key("job", box.id))
    assert await box.report(run) == "unknown"
    await box.rescue(run)
    assert (await box.listed(run)).source == box.id


async def test_a_sandbox_that_the_first_release_lost_goes_back_at_once_and_says_so(box):
    await box.lose(await box.run())
    new = {b"awaited", b"lost_cause", b"last_run", b"saved_runs"}
    await box.fields({name: value for name, value in (await box.fields()).items() if name not in new})
    assert await box.wake(HOUR)
    await box.run()
    assert (await box.status()).rollback.cause == "its VMM died"


async def test_use_moves_the_end_on_unless_a_lifetime_or_a_policy_fixes_it(box):
    async def life_after_a_use():
        await box.ledger.sandboxes.mark_used(box.id)
        status = await box.status()
        return round((status.expires_at - status.created_at).total_seconds() / HOUR)

    assert await life_after_a_use() == 30 * 24
    await box.ledger.sandboxes.extend(box.id, HOUR)
    assert await life_after_a_use() == 1
    await box.ledger.sandboxes.extend(box.id, HOUR, keep_unused=9 * HOUR)
    for cap, expected in ((3, 3), (2, 3), (20, 9)):
        await box.ledger.tenants.put("default", TenantRules(policy={"lifetime": cap * HOUR}))
        assert await life_after_a_use() == expected


@pytest.mark.parametrize(("max_stored", "kept"), [(None, 3), (0, 0)])
async def test_freezes_and_losses_in_a_loop_leave_no_snapshots_past_the_quota(box, max_stored, kept):
    await box.ledger.tenants.put("default", TenantRules(max_stored=max_stored))
    for _ in range(3):
        await box.lose(run := await box.run())
        await box.rescue(run)
        await box.freeze(await box.run())
    await box.ledger.snapshots.collect(0, 0)
    assert await box.ledger.snapshots.count("default") == kept + 1


async def reset(box, snapshot=None):
    start = ResetStart(snapshot, False, Grant())
    return await box.ledger.sandboxes.reset(await box.bench.get(box.id), start, ChangeRequest("me"), HOUR)


async def test_the_disk_of_a_lost_sandbox_is_not_rescued_over_any_later_reset(box):
    start = (await box.status()).snapshot
    await box.lose(lost := await box.run())
    assert await reset(box, start) == "done"
    await box.freeze(await box.run())
    assert await box.report(lost) == "done"
    await box.lose(later := await box.run())
    assert (await box.report(later), (await box.status()).rollback) == ("store", None)


async def test_a_reset_keeps_its_room_and_fences_the_old_run(box):
    start, run = (await box.status()).snapshot, await box.run()
    seen = await box.bench.get(box.id)
    assert await reset(box, start) == "done"
    assert not await box.ledger.sandboxes.set_network(seen, Grant(), ChangeRequest("me"))
    assert not await box.ledger.sandboxes.mark_frozen(box.id, run.token, again=False)
    lease = (await box.fields())[b"lease"].decode()
    renewal = await box.ledger.workers.renew(run.worker, lease)
    assert (renewal.attempts, renewal.resets) == ({}, ((box.id, run.attempt + 1, run.token),))
    claim = await box.ledger.attempts.claim(box.id, run.attempt + 1, lease, "next")
    assert (claim.origin.own, await box.report(run)) == (False, "done")
    assert (await box.ledger.workers.renew(run.worker, lease)).resets == ()

import itertools

import pytest

from sandfleet import NotFound
from sandfleet_store.ledger.leases.attempts import FAULT, AttemptReport, Outcome
from sandfleet_store.ledger.scheduling.backlog import Choice
from sandfleet_store.ledger.scheduling.view import ResourceVector
from tests.support.ledger import HOUR, join, submit


async def test_a_parent_stays_for_as_long_as_any_snapshot_needs_it(bench):
    ledger = bench.ledger
    box, token = await bench.sandbox()
    first = await bench.publish(box, token, "base", "one")
    await ledger.sandboxes.mark_saved(box, token, HOUR)
    await bench.publish(box, token, "base", "two")
    await ledger.sandboxes.mark_frozen(box, token, again=False)
    assert await bench.stored("base", "one", "two") == ["base", "one", "two"]
    assert (await bench.tenant()).snapshot_bytes == 300

    await ledger.snapshots.remove(first)
    assert await bench.stored("base", "one", "two") == ["base", "two"]
    await ledger.snapshots.remove((await bench.get(box)).source)
    assert await bench.stored("base", "two") == ["base", "two"]

    await ledger.jobs.cancel("default", box)
    assert await bench.stored("base", "two") == []
    assert (await bench.tenant()).snapshot_bytes == 0
    assert await ledger.snapshots.count("default") == 0
    assert len(await ledger.uploads.collect(HOUR, HOUR)) == 3


async def test_a_snapshot_with_a_collected_part_or_a_stale_token_is_not_published(bench):
    box, token = await bench.sandbox()
    snapshots = bench.ledger.snapshots
    assert await snapshots.publish(box, token, "snap_1", "0" * 64, ["0" * 64]) == "missing"
    assert await snapshots.publish(box, "stale", "snap_1", "0" * 64, []) == "fenced"
    assert await snapshots.count("default") == 0


async def test_a_job_frees_its_room_before_its_snapshot_is_stored_and_frees_it_once(bench):
    job = await submit(bench.ledger)
    token = await bench.start(job)
    for _ in range(2):
        await bench.ledger.attempts.free_resources(job, token)
    assert (await bench.tenant()).used == ResourceVector()
    await bench.publish(job, token, "one")
    assert await bench.ledger.attempts.suspend(job, token, AttemptReport({}))
    tenant = await bench.tenant()
    assert (tenant.used, tenant.queued) == (ResourceVector(), 1)


async def test_a_sandbox_is_lost_only_if_it_was_live(bench):
    ledger = bench.ledger
    box, token = await bench.sandbox()
    last = await bench.publish(box, token, "one")
    await ledger.sandboxes.mark_frozen(box, token, again=False)
    await ledger.sandboxes.wake(await bench.get(box))
    while (await bench.get(box)).state == "queued":
        await ledger.attempts.commit(box, await bench.start(box), Outcome(FAULT, "no VM"))
    assert (await bench.get(box)).state == "frozen"

    await ledger.sandboxes.wake(await bench.get(box))
    await bench.publish(box, await bench.live(box), "unfinished")
    await ledger.workers.resign("w", bench.lease)
    lost = await bench.get(box)
    assert (lost.state, lost.source) == ("lost", last)
    assert await bench.stored("one", "unfinished") == ["one"]


async def test_a_frozen_sandbox_is_assigned_only_to_a_compatible_worker_unless_disk_only(bench):
    ledger = bench.ledger
    await join(ledger, "other", compat="y")
    box, token = await bench.sandbox()
    await bench.publish(box, token, "one")
    await ledger.sandboxes.mark_frozen(box, token, again=True)
    assert await ledger.backlog.assign([Choice(box, "other")], HOUR) == []
    await ledger.sandboxes.wake(await bench.get(box), disk_only=True)
    assert len(await ledger.backlog.assign([Choice(box, "other")], HOUR)) == 1


async def test_a_suspension_is_no_new_attempt_and_resumes_only_once(bench):
    ledger = bench.ledger
    job = await submit(ledger, priority=10)
    first = await bench.start(job)
    suspension = await bench.publish(job, first, "one")
    assert await ledger.attempts.suspend(job, first, AttemptReport({}, 7))
    assert (await bench.get(job)).state == "suspended"
    with pytest.raises(NotFound):
        await ledger.snapshots.get("default", suspension)

    [assignment] = await ledger.backlog.assign([Choice(job, "w")], HOUR)
    claim = await ledger.attempts.claim(job, assignment.attempt, bench.lease, "second")
    assert (claim.attempt, claim.origin.own, claim.first_token, claim.log_size) == (1, True, first, 7)
    assert not await ledger.attempts.commit(job, first, Outcome("succeeded"))

    assert await ledger.snapshots.use_suspension(job, "second")
    await ledger.attempts.commit(job, "second", Outcome(FAULT, "VMM died"))
    await ledger.backlog.end_backoff()
    [assignment] = await ledger.backlog.assign([Choice(job, "w")], HOUR)
    claim = await ledger.attempts.claim(job, assignment.attempt, bench.lease, "third")
    assert (claim.attempt, claim.origin, claim.log_size) == (2, None, 0)
    assert await bench.stored("one") == []


async def test_a_suspension_whose_vm_never_ran_on_is_tried_again_a_few_times(bench):
    ledger = bench.ledger
    job = await submit(ledger, priority=10, max_faults=0)
    await bench.publish(job, first := await bench.start(job), "one")
    await ledger.attempts.suspend(job, first, AttemptReport({}, 7))
    for number in range(5):
        assert (await bench.get(job)).state == "suspended"
        await ledger.backlog.end_backoff()
        [assignment] = await ledger.backlog.assign([Choice(job, "w")], HOUR)
        claim = await ledger.attempts.claim(job, assignment.attempt, bench.lease, token := f"try-{number}")
        assert (claim.attempt, claim.origin.own, claim.first_token, claim.log_size) == (1, True, first, 7)
        if number % 2:
            await ledger.attempts.commit(job, token, Outcome(FAULT, "no fetch"), AttemptReport({}, 7))
        else:
            await ledger.attempts.append_log(job, token, 0, 0, b"7 bytes")
            await ledger.workers.resign("w", bench.lease)
            bench.lease = await join(ledger, "w", compat="x", platform="test")
    assert (await bench.get(job)).state == "errored"
    assert (await bench.stored("one"), (await bench.tenant()).queued) == ([], 0)


async def test_dependants_start_from_the_frozen_vm_whether_they_came_before_or_after_it(bench):
    ledger = bench.ledger
    parent = await submit(ledger, after="freeze")
    early, token = await bench.after(parent), await bench.start(parent)
    assert await ledger.backlog.assign([Choice(early, "w")], HOUR) == []
    frozen = await bench.publish(parent, token, "one")
    await ledger.attempts.commit(parent, token, Outcome("succeeded", exit_code=0))
    await ledger.waiting.advance()
    for job in (early, await bench.after(parent)):
        assert (await bench.get(job)).source == frozen
        await bench.start(job)


async def test_a_chain_is_cancelled_when_its_first_job_freezes_nothing(bench):
    ledger = bench.ledger
    chain = [await submit(ledger)]
    for _ in range(3):
        chain.append(await bench.after(chain[-1]))
    await ledger.jobs.cancel("default", chain[0])
    await ledger.waiting.advance()
    for parent, job in [*itertools.pairwise(chain), (chain[0], await bench.after(chain[0]))]:
        status = (await bench.get(job)).status()
        assert status.state == "cancelled"
        assert status.reason == f"job {parent}, which it starts from, ended with nothing frozen"
    assert (await bench.tenant()).queued == 0


async def test_jobs_whose_memory_no_worker_can_resume_any_more_start_again_or_end(bench):
    ledger, jobs = bench.ledger, [await submit(bench.ledger, max_faults=faults) for faults in (1, 0, 0)]
    for job in jobs:
        await bench.publish(job, token := await bench.start(job), "one")
        if job != jobs[-1]:
            await ledger.attempts.suspend(job, token, AttemptReport({}))
    await ledger.attempts.commit(job, token, Outcome("succeeded", exit_code=0))
    jobs[-1] = await bench.after(job)

    async def states(grace):
        await ledger.backlog.end_stranded(grace)
        return [(await bench.get(job)).state for job in jobs]

    waiting = ["suspended", "suspended", "queued"]
    assert await states(0) == waiting
    await ledger.workers.resign("w", bench.lease)
    assert await states(0) == waiting, "with no worker online, jobs wait"
    bench.lease = await join(ledger, "w", compat="upgraded")
    assert await states(HOUR) == waiting
    assert await states(0) == ["queued", "errored", "cancelled"]
    assert "saved with test" in (await bench.get(jobs[0])).status().history[0].reason
    await bench.start(jobs[0])
    assert (await bench.tenant()).queued == 0


async def test_neither_damaged_snapshots_nor_faults_between_sound_sandboxes_quarantine_a_worker(bench):
    ledger = bench.ledger
    await ledger.workers.resign("w", bench.lease)
    bench.lease = await join(ledger, "w", quarantine_after=2)

    async def state_after_a_fault(**kind):
        job = await submit(ledger, max_faults=0)
        await ledger.attempts.commit(job, await bench.start(job), Outcome(FAULT, "cause", **kind))
        return (await ledger.backlog.view()).hosts[0].state

    assert [await state_after_a_fault(anywhere=each) for each in (True, True, False)] == ["ready"] * 3
    await bench.sandbox()
    assert await state_after_a_fault(by_tenant=True) == "ready"
    await bench.sandbox()
    assert [await state_after_a_fault(by_tenant=each) for each in (True, False)] == ["ready", "quarantined"]


async def test_a_removed_snapshot_stays_removed_when_its_sandbox_is_lost(bench):
    box, token = await bench.sandbox()
    last = await bench.publish(box, token, "one")
    await bench.ledger.sandboxes.mark_saved(box, token, HOUR)
    await bench.ledger.snapshots.remove(last)
    await bench.ledger.workers.resign("w", bench.lease)
    with pytest.raises(NotFound):
        await bench.ledger.snapshots.get("default", last)

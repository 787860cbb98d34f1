"""Jobs that wait: for parents, for a delay, and for their turn in a group."""

import pytest

from sandfleet.errors import Conflict, NotFound, Unavailable
from sandfleet.models.batches import BatchSpec
from sandfleet.models.fleet import TenantRules
from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger.jobs.submission import Ending, PolicyDecision, Submission, SubmitSettings
from sandfleet_store.ledger.leases.attempts import FAULT, Outcome
from tests.support.ledger import HOUR, submit


def taking(job):
    return [{"source": f"job://{job}/out", "path": "in"}]


@pytest.mark.parametrize(
    ("endings", "runs"),
    [
        (["succeeded", "succeeded"], {"success", "always"}),
        (["succeeded", "failed"], {"failure", "always"}),
        (["timed_out", "succeeded"], {"failure", "always"}),
        (["errored", "cancelled"], {"failure", "always"}),
        (["succeeded", "cancelled"], {"always"}),
    ],
)
async def test_when_decides_alike_for_a_child_that_came_before_its_parents_ended_and_after(
    bench, endings, runs
):
    parents = [await submit(bench.ledger) for _ in endings]

    async def children():
        return [
            (when, await submit(bench.ledger, needs=parents, when=when))
            for when in ("success", "failure", "always")
        ]

    early = await children()
    for parent, state in zip(parents, endings, strict=True):
        assert await bench.ready(*(job for _, job in early)) == []
        await bench.end(parent, state)
    for when, job in early + await children():
        status = (await bench.get(job)).status()
        assert (bool(await bench.ready(job)), status.skipped) == (when in runs, when not in runs)
        assert status.needs == parents
        assert when in runs or any(parent in status.reason for parent in parents)


async def test_a_failure_reaches_a_step_on_failure_through_skipped_jobs_and_a_cancel_does_not(bench):
    for state, runs in (("failed", True), ("cancelled", False)):
        build = await submit(bench.ledger)
        test = await submit(bench.ledger, needs=[build])
        notify = await submit(bench.ledger, needs=[test], when="failure")
        await bench.end(build, state)
        assert await bench.ready(test, notify) == [notify] * runs


async def test_a_cancel_flows_down_at_once_and_a_failure_waits_for_the_other_parents(bench, redis):
    failed, cancelled, slow = [await submit(bench.ledger) for _ in range(3)]
    first, second = [await submit(bench.ledger, needs=[each, slow]) for each in (failed, cancelled)]
    await bench.end(failed, "failed")
    await bench.end(cancelled, "cancelled")
    assert [(await bench.get(job)).state for job in (first, second)] == ["queued", "cancelled"]
    assert redis.smembers(f"sf:dependants:{slow}") == {first.encode()}
    assert (await bench.ledger.waiting.of(first)).parents == [slow]


async def test_one_script_releases_a_bounded_number_and_the_scheduler_the_rest(bench):
    parent = await submit(bench.ledger)
    submissions = [Submission(JobSpec(command="x", needs=[parent]), "base@1") for _ in range(230)]
    await bench.ledger.jobs.submit_all("default", submissions, SubmitSettings())

    async def queued():
        return sum(lane.length for lane in (await bench.ledger.backlog.view()).lanes)

    await bench.end(parent, "succeeded")
    assert await queued() == 200
    await bench.ledger.waiting.advance()
    assert await queued() == 230


async def test_a_child_keeps_the_vm_that_it_starts_from_while_it_waits_for_others(bench):
    ledger = bench.ledger
    build, slow = await submit(ledger, after="freeze"), await submit(ledger)
    child = await bench.after(build, needs=[slow])
    frozen = await bench.publish(build, token := await bench.start(build), "one")
    await ledger.attempts.commit(build, token, Outcome("succeeded", exit_code=0))
    await ledger.snapshots.remove(frozen)
    assert (await bench.stored("one"), await bench.ready(child)) == (["one"], [])
    await bench.end(slow, "succeeded")
    assert (await bench.get(child)).source == frozen
    await bench.start(child)


async def test_a_job_cannot_be_removed_while_another_is_to_take_its_artifacts(bench):
    ledger = bench.ledger
    await bench.end(parent := await submit(ledger), "succeeded")
    child, record = (
        await submit(ledger, inputs=taking(parent)),
        await ledger.jobs.find(None, parent, whole=True),
    )
    with pytest.raises(Conflict, match="takes the artifacts"):
        await ledger.removal.remove(record, "somebody", HOUR)
    await bench.end(child, "succeeded")
    assert await ledger.removal.remove(record, "somebody", HOUR)


async def test_an_archived_parent_counts_unless_its_artifacts_may_be_being_deleted(bench):
    ledger, gone = bench.ledger, "job_" + "0" * 25

    async def child(finished, **fields):
        endings = {gone: Ending("succeeded", finished, None, "destroy", False, False)} if finished else {}
        submission = Submission(JobSpec(command="x", **fields), "base@1", endings=endings)
        return (await ledger.jobs.enter("default", submission, SubmitSettings())).id

    assert await bench.ready(await child(1, needs=[gone]))
    with pytest.raises(NotFound, match="have expired"):
        await child(1, inputs=taking(gone))
    with pytest.raises(Unavailable, match="has just left"):
        await child(None, needs=[gone])
    assert await bench.ready(await child(await ledger.connection.now(), inputs=taking(gone)))
    assert await ledger.waiting.with_readers([gone, "other"]) == {gone}


@pytest.mark.parametrize("verdict", ["approved", "rejected"])
async def test_a_job_that_takes_held_artifacts_waits_for_the_verdict(bench, verdict):
    ledger = bench.ledger
    held = Submission(
        JobSpec(command="x", artifacts="out"), "base@1", admission=PolicyDecision(export="a rule")
    )
    parent = (await ledger.jobs.enter("default", held, SubmitSettings())).id
    takers, other = [await submit(ledger, inputs=taking(parent))], await submit(ledger, needs=[parent])
    on_failure = await submit(ledger, inputs=taking(parent), when="failure")
    await bench.end(parent, "succeeded")
    assert (await bench.get(on_failure)).skipped
    takers.append(await submit(ledger, inputs=taking(parent), when="always"))
    assert await bench.ready(*takers, other) == [other]
    await ledger.approvals.decide_export("default", parent, verdict, "somebody", "", HOUR)
    takers.append(await submit(ledger, inputs=taking(parent)))
    assert await bench.ready(*takers) == (takers if verdict == "approved" else [])
    for job in takers if verdict == "rejected" else ():
        assert "was rejected" in (await bench.get(job)).reason


async def test_a_group_runs_in_order_through_retries_whatever_the_priorities(bench):
    ledger = bench.ledger
    first = await submit(ledger, group="deploy", priority=1)
    second, third = [await submit(ledger, group="deploy", priority=100) for _ in range(2)]
    await ledger.attempts.commit(first, await bench.start(first), Outcome(FAULT, "lost"))
    await ledger.backlog.end_backoff()
    assert await bench.ready(first, second, third) == [first]
    assert await ledger.waiting.of(third) == (2, (), "group", "deploy", first)
    await bench.end(second, "cancelled")
    assert await bench.ready(third) == []
    await bench.end(first, "failed")
    assert await bench.ready(third) == [third]


async def test_a_superseding_job_cancels_the_older_ones_and_starts_once_they_have_ended(bench):
    ledger = bench.ledger
    running, queued, elsewhere = [await submit(ledger, group=group) for group in ("main", "main", "other")]
    token = await bench.start(running)
    new = await submit(ledger, group="main", supersede=True)
    assert (await bench.get(queued)).reason == f"it was superseded by job {new}"
    assert await bench.ready(new, elsewhere) == [elsewhere]
    await ledger.attempts.commit(running, token, Outcome("cancelled"))
    assert (await bench.get(running)).reason == f"it was superseded by job {new}"
    assert await bench.ready(new) == [new]


async def test_a_delay_comes_first_and_then_the_queue_timeout_counts(bench, redis):
    ledger = bench.ledger
    late, started = [await submit(ledger, delay=HOUR, queue_timeout=60) for _ in range(2)]
    notify = await submit(ledger, needs=[late], when="failure")
    await ledger.backlog.end_backoff()
    assert await bench.ready(late, started) == []
    assert redis.zscore("sf:start_by", late) == redis.zscore("sf:backoff", late) + 60_000
    redis.zadd("sf:backoff", {late: 0, started: 0})
    await bench.start(started)
    assert await bench.ready(late) == [late]
    redis.zadd("sf:start_by", {late: 0, started: 0})
    await ledger.waiting.advance()
    assert (await bench.get(late)).reason == "it did not start within its `queue_timeout`"
    assert (await bench.get(started)).cancel is None
    assert await bench.ready(late, notify) == [notify]


async def test_a_stage_on_failure_is_not_skipped_for_the_cancel_of_another_parent(bench):
    build, other = await submit(bench.ledger, after="freeze-on-failure"), await submit(bench.ledger)
    stage = await bench.after(build, needs=[other])
    await bench.end(other, "cancelled")
    assert not (await bench.get(stage)).done


async def test_no_job_of_a_cancelled_batch_is_released_before_the_cancel_reaches_it(bench):
    ledger = bench.ledger
    batch, _ = await ledger.batches.open("default", BatchSpec())
    parent = await submit(ledger)
    cleanup = Submission(JobSpec(command="x", needs=[parent], when="always"), "base@1")
    [job] = await ledger.jobs.submit_all("default", [cleanup], SubmitSettings(), batch.id)
    await ledger.batches.cancel("default", batch.id)
    await bench.end(parent, "cancelled")
    assert await bench.ready(job.id) == []


async def test_another_tenants_job_is_no_parent(bench):
    await bench.end(parent := await submit(bench.ledger), "succeeded")
    await bench.ledger.tenants.put("other", TenantRules())
    with pytest.raises(Unavailable):
        await submit(bench.ledger, "other", needs=[parent])


@pytest.mark.parametrize("supersede", [False, True])
async def test_a_job_that_an_earlier_release_left_in_a_line_blocks_nobody(bench, redis, supersede):
    redis.zadd("sf:group:default:g", {"job_gone": 0.5})
    assert await bench.ready(await submit(bench.ledger, group="g", supersede=supersede))

"""A job and its grader."""

import random

import pytest

from sandfleet.models.batches import BatchSpec
from sandfleet.models.spec.grading import grader_of
from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger.jobs.submission import Submission, SubmitSettings
from sandfleet_store.ledger.leases.attempts import FAULT, AttemptReport, Outcome
from tests.support.ledger import submit

SUCCESS = Outcome("succeeded", exit_code=0)


async def graded(bench, sees="artifacts", batch=None, **fields):
    spec = JobSpec(command="solve", grade={"command": "check", "sees": sees}, **fields)
    submission = Submission(spec, "base@1", grader=Submission(grader_of(spec, "base@1"), "base@1"))
    [job] = await bench.ledger.jobs.submit_all("default", [submission], SubmitSettings(0), batch)
    return job.id, (await bench.get(job.id)).grader


async def end(bench, job, outcome=SUCCESS, *, saves=False, **report):
    token = await bench.start(job)
    snapshot = saves and await bench.publish(job, token, job)
    assert await bench.ledger.attempts.commit(job, token, outcome, AttemptReport({"stdout": job}, **report))
    return snapshot


async def status(bench, job):
    return (await bench.get(job)).status()


@pytest.mark.parametrize("outcome", [SUCCESS, Outcome("failed", "boom", 3), Outcome("timed_out", "late")])
async def test_a_job_ends_as_its_command_did_once_its_grader_has_ended(bench, outcome):
    job, grader = await graded(bench)
    child = await submit(bench.ledger, needs=[job], when="always")
    assert await bench.ready(job, grader, child) == [job]
    await end(bench, job, outcome, cwd="/app")
    assert (await bench.ready(job, grader, child), (await status(bench, job)).state) == ([grader], "running")
    claim = await bench.claim(grader)
    assert (claim.graded.id, claim.graded.state, claim.spec.cwd) == (job, outcome.state, "/app")
    report = AttemptReport({"stdout": "2 of 3"}, score={"tests": 2 / 3})
    await bench.ledger.attempts.commit(grader, claim.token, Outcome("failed", exit_code=1), report)
    ended = await status(bench, job)
    assert (ended.state, ended.reason, ended.exit_code) == (outcome.state, outcome.reason, outcome.exit_code)
    assert (ended.score, ended.stdout, ended.undelivered) == ({"tests": 2 / 3}, job, [])
    assert (ended.grade.state, ended.grade.exit_code, ended.grade.stdout) == ("failed", 1, "2 of 3")
    assert await bench.ready(child) == [child]


async def test_only_the_last_of_a_jobs_attempts_is_graded(bench):
    job, grader = await graded(bench, retries=1)
    await end(bench, job, Outcome("failed", exit_code=1))
    await bench.ledger.backlog.end_backoff()
    assert await bench.ready(job, grader) == [job]


@pytest.mark.parametrize(("faults", "score"), [(3, 1), (4, None)])
async def test_a_fault_while_grading_runs_only_the_grader_again(bench, faults, score):
    job, grader = await graded(bench, "machine", max_faults=0)
    await end(bench, job, saves=True)
    for _ in range(faults):
        await end(bench, grader, Outcome(FAULT, "its worker died"))
    if score:
        await end(bench, grader, score=score)
    ended = await status(bench, job)
    assert (ended.state, ended.attempts, ended.score, ended.grade.attempts) == ("succeeded", 1, score, 4)
    assert ended.undelivered == ([] if score else [f"its grader {grader} gave no score: its worker died"])


@pytest.mark.parametrize(
    ("sees", "after"), [("files", "destroy"), ("machine", "freeze-on-failure"), ("files", "freeze")]
)
async def test_a_vm_that_only_the_grader_needs_goes_with_it(bench, sees, after):
    job, grader = await graded(bench, sees, after=after)
    snapshot = await end(bench, job, saves=True)
    assert await bench.stored(job) == [job]
    claim = await bench.claim(grader)
    assert (claim.origin.disk_only, claim.origin.own) == (sees == "files", False)
    await bench.ledger.attempts.commit(grader, claim.token, SUCCESS, AttemptReport({}, score=1))
    kept = after == "freeze"
    assert ((await status(bench, job)).snapshot, await bench.stored(job)) == (
        (snapshot, [job]) if kept else (None, [])
    )


async def test_the_score_of_an_attempt_that_ended_in_a_fault_does_not_count(bench):
    job, grader = await graded(bench)
    await end(bench, job)
    await end(bench, grader, Outcome(FAULT, "its worker failed"), score=1)
    await end(bench, grader, Outcome("timed_out", "late"))
    assert (await status(bench, job)).score is None


async def test_without_the_vm_that_it_sees_a_grader_gives_null(bench):
    job, _ = await graded(bench, "files")
    await end(bench, job)
    ended = await status(bench, job)
    assert (ended.state, ended.score, ended.grade.state) == ("succeeded", None, "cancelled")
    assert "was not kept" in ended.grade.reason


async def test_a_graded_job_keeps_its_place_under_a_cap_and_counts_once(bench, redis):
    batch, _ = await bench.ledger.batches.open("default", BatchSpec(concurrency=1, max_errors=1))
    (first, grader), (second, _) = [await graded(bench, batch=batch.id) for _ in range(2)]
    assert (redis.hget("sf:tenant:default", "queued"), redis.zcard("sf:jobs:default")) == (b"2", 2)
    await end(bench, first)
    assert await bench.ready(grader, second) == [grader]
    await end(bench, grader, Outcome("errored", "no such input"))
    found = await bench.ledger.batches.get("default", batch.id)
    assert (found.counts, found.state) == ({"succeeded": 1, "queued": 1}, "stopped")


@pytest.mark.parametrize("seed", range(20))
async def test_whatever_is_cancelled_or_fails_both_halves_end_and_hold_nothing(bench, redis, seed):
    draw = random.Random(seed)
    job, grader = await graded(bench, sees := draw.choice(["artifacts", "files", "machine"]))
    tokens, scored = {}, False
    while not ((await bench.get(job)).done and (await bench.get(grader)).done):
        await bench.ledger.backlog.end_backoff()
        if draw.random() < 0.2:
            await bench.ledger.jobs.cancel("default", draw.choice([job, grader]))
        elif ready := await bench.ready(job, grader):
            assert not tokens
            tokens[ready[0]] = await bench.start(ready[0])
        else:
            running, token = tokens.popitem()
            state = draw.choice(["succeeded", "timed_out", "errored", FAULT])
            if running == job and sees != "artifacts" and draw.random() < 0.8:
                await bench.publish(job, token, "vm")
            gives = running == grader and state == "succeeded"
            scored |= gives and not (await bench.get(job)).done
            await bench.ledger.attempts.commit(
                running, token, Outcome(state, "why"), AttemptReport({}, score=1 if gives else None)
            )
    assert bool((await status(bench, job)).score) == scored
    assert await bench.stored("vm") == []
    assert redis.hmget("sf:tenant:default", "queued", "used_slots") in ([b"0", b"0"], [b"0", None])
    assert not [*redis.keys("sf:parents:*"), *redis.keys("sf:readers"), *redis.keys("sf:waiting_lanes:*")]

"""Jobs that start from another: `when`, and what they count against while they wait."""

import json

import pytest

from sandfleet.errors import QuotaExceeded
from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger.jobs import jobs as ledger_jobs
from sandfleet_store.ledger.jobs.jobs import Accepted
from sandfleet_store.ledger.jobs.submission import PolicyDecision, StartSource, Submission, SubmitSettings
from sandfleet_store.ledger.leases.attempts import Outcome
from tests.support.stand_in import SUCCESS, eventually, retention

FAILED, TIMED_OUT = Outcome("failed", exit_code=1), Outcome("timed_out", "it ran out of time")


async def freeze(fleet, worker, job, outcome):
    attempt, snapshots = await worker.claim(job), fleet.ledger.snapshots
    await snapshots.publish(job, attempt.claim.token, snapshots.new_id(), "0" * 64, [])
    await attempt.end(outcome)


async def released(api, job):
    async def read():
        status = await api.job(job)
        return "waiting for job" not in (status["waiting"] or "") and status

    return await eventually(read)


@pytest.mark.parametrize("ends", ["later", "earlier", "archived"])
@pytest.mark.parametrize(
    ("after", "outcome", "runs"),
    [
        ("freeze", SUCCESS, {None, "success", "always"}),
        ("freeze", FAILED, {"failure", "always"}),
        ("freeze", TIMED_OUT, {"failure", "always"}),
        ("freeze-on-failure", FAILED, {None, "failure", "always"}),
    ],
)
async def test_a_stage_runs_only_after_the_ending_that_it_asks_for(
    api, fleet, worker, ends, after, outcome, runs
):
    parent = await api.submit(after=after)
    if ends != "later":
        await freeze(fleet, worker, parent, outcome)
    if ends == "archived":
        assert await retention(fleet, archive_after=0).archive() == 1
    stages = {
        when: await api.submit(**{"from": parent}, when=when)
        for when in (None, "success", "failure", "always")
    }
    sandbox = (await api.json("POST", "/v1/sandboxes", json={"from": parent}))["id"]
    if ends == "later":
        await freeze(fleet, worker, parent, outcome)

    for when, stage in stages.items():
        status = await released(api, stage)
        assert status["state"] == ("queued" if when in runs else "cancelled"), when
        if when not in runs:
            assert (
                f"job {parent}, which it starts from, {outcome.state.replace('_', ' ')}" in status["reason"]
            )
    assert (await worker.claim(sandbox)).claim.origin


@pytest.mark.parametrize(("after", "state"), [("freeze", "cancelled"), ("freeze-on-failure", "queued")])
async def test_stages_that_an_earlier_release_queued_get_the_default(
    cluster, api, fleet, worker, after, state
):
    parent = await api.submit(after=after, env={"after": "freeze-on-failure"})
    stage = await api.submit(**{"from": parent})
    with cluster.redis.client() as redis:
        for job in (parent, stage):
            assert "when" not in json.loads(redis.hget(f"sf:job:{job}", "spec"))
            assert redis.hdel(f"sf:job:{job}", "after")
    await freeze(fleet, worker, parent, FAILED)
    assert (await released(api, stage))["state"] == state


@pytest.mark.parametrize("origin", [{}, {"from": "snap_" + "0" * 25}])
async def test_when_needs_a_parent(api, origin):
    job = {"command": "true", "when": "failure", **origin}
    assert "needs `from` with the id of a job" in await api.refusal(422, "POST", "/v1/jobs", json=job)


@pytest.mark.parametrize("waits_for", ["an approval", "a parent"])
async def test_jobs_outside_the_lanes_count_against_the_limit_on_lanes(api, fleet, monkeypatch, waits_for):
    monkeypatch.setattr(ledger_jobs, "MAX_LANES", 3)
    parent, jobs = await api.submit(after="freeze"), fleet.ledger.jobs
    how = (
        {"source": StartSource(parent=parent)}
        if waits_for == "a parent"
        else {"admission": PolicyDecision(held="x")}
    )

    async def add(*priorities):
        waiting = [Submission(JobSpec(command="true", priority=each), "base@1", **how) for each in priorities]
        return await jobs.submit_all("acme", waiting, SubmitSettings())

    replies = await add(1, 2, 2, 3)
    assert [type(reply) for reply in replies] == [Accepted, Accepted, Accepted, QuotaExceeded]
    assert "combinations of priority" in str(replies[-1])
    await jobs.cancel("acme", replies[0].id)
    assert isinstance((await add(3))[0], Accepted)

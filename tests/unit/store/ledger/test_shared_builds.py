"""Which build of a stock template a job gets, and for how long a replaced one stays."""

import pytest

from sandfleet.models.batches import BatchSpec
from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger.jobs.submission import Submission, SubmitSettings
from sandfleet_store.ledger.leases.attempts import Outcome
from sandfleet_store.ledger.scheduling.backlog import Choice
from sandfleet_store.ledger.storage.parts import NewPart
from sandfleet_store.ledger.storage.shared_builds import NewSharedBuild, SharedBuildsView
from tests.support.ledger import HOUR, submit

BASE = "base@1"


async def publish(ledger, digest, *, replace=True):
    """At a later millisecond than all that came before."""
    await ledger.parts.complete(NewPart(part := digest * 64, ""), part, 100)
    began = await ledger.connection.now()
    while await ledger.connection.now() == began:
        pass
    assert await ledger.shared_builds.publish(
        [NewSharedBuild(BASE, digest, "{}", [part], False)], replace=replace
    )


async def kept(ledger):
    await ledger.shared_builds.collect(["default"], -60)
    return [each.digest for each in (await ledger.shared_builds.read(SharedBuildsView())).builds]


async def run(bench, job):
    """Return the digest of the build that it got."""
    ledger = bench.ledger
    [assignment] = await ledger.backlog.assign([Choice(job, "w")], HOUR)
    claim = await ledger.attempts.claim(job, assignment.attempt, bench.lease, "token")
    assert await ledger.attempts.commit(job, "token", Outcome("succeeded", exit_code=0))
    return (await ledger.shared_builds.read(SharedBuildsView())).find(BASE, claim.stock.at).digest


@pytest.mark.parametrize(("replace", "current"), [(False, "a"), (True, "b")])
async def test_only_a_refresh_replaces_a_build(ledger, replace, current):
    await publish(ledger, "a")
    await publish(ledger, "b", replace=replace)
    assert await kept(ledger) == [current]


async def test_a_queued_job_keeps_the_build_that_it_was_submitted_for(bench, ledger):
    await publish(ledger, "a")
    earlier = await submit(ledger)
    await publish(ledger, "b")
    later = await submit(ledger)
    assert await kept(ledger) == ["a", "b"]
    assert await run(bench, earlier) == "a"
    assert await kept(ledger) == ["b"]
    assert await run(bench, later) == "b"


async def test_all_of_a_batch_gets_one_build_until_it_is_begun_again(bench, ledger):
    async def add(command):
        item = Submission(JobSpec(command=command), BASE, occurrence=0)
        return (await ledger.jobs.submit_all("default", [item], SubmitSettings(0), batch.id))[0].id

    await publish(ledger, "a")
    batch, *_ = await ledger.batches.open("default", BatchSpec(name="eval"))
    first = await add("one")
    await publish(ledger, "b")
    second = await add("two")
    assert [await run(bench, job) for job in (first, second)] == ["a", "a"]
    await ledger.batches.open("default", BatchSpec(name="eval"))
    assert await run(bench, await add("three")) == "b"


async def test_builds_whose_part_has_been_collected_are_all_refused(ledger):
    await ledger.parts.complete(NewPart("a" * 64, ""), "object", 100)
    builds = [NewSharedBuild(key, key, "{}", [key * 64], False) for key in "ab"]
    assert (await ledger.shared_builds.publish(builds), await kept(ledger)) == (False, [])

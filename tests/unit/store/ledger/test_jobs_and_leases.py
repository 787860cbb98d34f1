"""The ledger's rules about time and faults."""

import pytest

from sandfleet.errors import Conflict
from sandfleet.models.fleet import TenantRules
from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger.jobs.submission import Submission, SubmitSettings
from sandfleet_store.ledger.leases.attempts import FAULT, Outcome
from sandfleet_store.ledger.scheduling.backlog import DELIVERIES, Choice
from tests.support.ledger import HOUR, NO_OUTAGE, fall_silent, join, offer, record, start, submit

BROKEN = Outcome(FAULT, "the VMM crashed")
EXIT_1 = Outcome("failed", exit_code=1)
EXIT_0 = Outcome("succeeded", exit_code=0)


@pytest.fixture
async def lease(ledger):
    return await join(ledger, "host", quarantine_after=3)


@pytest.fixture
def attempt(ledger, lease):
    async def attempt(job, outcome):
        assert await ledger.attempts.commit(job, await start(ledger, job, "host", lease), outcome)
        return await record(ledger, job)

    return attempt


def now(redis):
    seconds, microseconds = redis.time()
    return seconds * 1000 + microseconds // 1000


async def host(ledger):
    return (await ledger.backlog.view()).hosts[0]


async def test_the_pause_between_attempts_doubles_up_to_a_minute(ledger, redis, attempt):
    job = await submit(ledger, backoff=10, retries=5)
    for pause in (10_000, 20_000, 40_000, 60_000, 60_000):
        before = now(redis)
        not_before = (await attempt(job, EXIT_1)).not_before
        assert before <= not_before - pause <= now(redis)
        redis.zadd("sf:backoff", {job: 0})


async def test_a_job_cannot_be_placed_during_its_pause(ledger, attempt):
    job = await submit(ledger, backoff=HOUR)
    await attempt(job, BROKEN)
    await ledger.backlog.end_backoff()
    assert await ledger.backlog.assign([Choice(job, "host")], HOUR) == []


async def test_a_repeated_job_keeps_its_place_and_avoids_the_host_that_failed_it(ledger, attempt):
    first, second = await submit(ledger), await submit(ledger)
    await attempt(first, BROKEN)
    await ledger.backlog.end_backoff()
    [lane] = (await ledger.backlog.view(depth=2)).lanes
    assert [(head.id, head.avoid) for head in lane.heads] == [(first, "host"), (second, None)]


@pytest.mark.parametrize(
    ("fields", "outcomes", "final"),
    [
        ({}, [EXIT_1], "failed"),
        ({"retries": 2}, [EXIT_1] * 3, "failed"),
        ({"retries": 2}, [EXIT_1, EXIT_0], "succeeded"),
        ({"retries": 2}, [Outcome("timed_out")], "timed_out"),
        ({}, [BROKEN] * 4, "errored"),
        ({"max_faults": 0, "retries": 5}, [BROKEN], "errored"),
        ({"max_faults": 1, "retries": 1}, [BROKEN, EXIT_1, EXIT_1], "failed"),
        ({"max_faults": 1, "retries": 1}, [EXIT_1, BROKEN, BROKEN], "errored"),
    ],
)
async def test_retries_and_faults_have_separate_budgets(ledger, attempt, fields, outcomes, final):
    job = await submit(ledger, **fields)
    states = [(await attempt(job, outcome)).state for outcome in outcomes]
    assert states == ["queued"] * (len(outcomes) - 1) + [final]


async def test_a_lasting_fault_is_repeated_only_if_there_is_another_host(ledger, attempt):
    disk_full = Outcome(FAULT, "the disk is full", lasting=True)
    assert (await attempt(await submit(ledger), disk_full)).state == "errored"
    await join(ledger, "other")
    assert (await attempt(await submit(ledger), disk_full)).state == "queued"


async def test_a_job_that_is_never_claimed_goes_back_without_losing_an_attempt(ledger, lease):
    job = await submit(ledger, max_faults=0)
    sent = await ledger.backlog.assign([Choice(job, "host")], 0)
    while again := await ledger.backlog.redeliver(0):
        sent += again
    assert sent == [(job, 1, "host")] * DELIVERIES
    assert (await host(ledger)).state == "stalled"
    await start(ledger, job, "other", await join(ledger, "other"))
    assert (await record(ledger, job)).attempts == 1


async def test_faults_in_a_row_quarantine_a_host_for_twice_as_long_each_time(ledger, redis, attempt):
    for _ in range(2):
        await attempt(await submit(ledger), BROKEN)
    for hours in (1, 2, 4):
        assert (await host(ledger)).state == "ready"
        before, job = now(redis), await submit(ledger)
        await attempt(job, BROKEN)
        found = await host(ledger)
        assert (found.state, found.report().last_fault) == ("quarantined", BROKEN.reason)
        assert before <= found.quarantined_until - hours * HOUR * 1000 <= now(redis)
        assert await ledger.backlog.assign([Choice(await submit(ledger), "host")], HOUR) == []
        redis.hset("sf:worker:host", "quarantined", 1)


async def test_neither_one_bad_job_nor_scattered_faults_quarantine_a_host(ledger, attempt):
    bad = await submit(ledger)
    for _ in range(4):
        await attempt(bad, BROKEN)
    for outcome in (EXIT_1, BROKEN, BROKEN, EXIT_0, BROKEN, BROKEN):
        await attempt(await submit(ledger), outcome)
    assert (await host(ledger)).state == "ready"


async def test_what_a_guest_can_cause_quarantines_a_host_only_when_several_tenants_meet_it(ledger, attempt):
    crash = Outcome("failed", "the VMM crashed", by_tenant=True)
    for outcome in (crash, Outcome(FAULT, "it did not start", by_tenant=True), Outcome("errored")) * 3:
        await attempt(await submit(ledger), outcome)
    for tenant in ("second", "third"):
        assert (await host(ledger)).state == "ready"
        await ledger.tenants.put(tenant, TenantRules())
        await attempt(await submit(ledger, tenant), crash)
    assert (await host(ledger)).state == "quarantined"


async def test_a_job_that_is_returned_uses_up_none_of_its_faults(ledger, attempt):
    job, returned = (
        await submit(ledger, max_faults=0),
        Outcome(FAULT, "stopped", anywhere=True, returned=True),
    )
    states = [(await attempt(job, outcome)).state for outcome in (returned, returned, BROKEN)]
    assert states == ["queued", "queued", "errored"]


async def test_a_host_that_an_operator_lets_back_in_starts_afresh(ledger, attempt):
    for _ in range(3):
        await attempt(await submit(ledger), BROKEN)
    await ledger.workers.drain("host", draining=False)
    await attempt(await submit(ledger), BROKEN)
    assert (await host(ledger)).state == "ready"


async def test_a_quarantine_and_a_drain_outlive_a_lost_lease_but_not_a_restart(ledger, redis, attempt):
    async def come_back(process):
        fall_silent(redis, "host")
        await ledger.workers.expire(NO_OUTAGE)
        await join(ledger, "host", process=process)
        return (await host(ledger)).state

    for _ in range(3):
        await attempt(await submit(ledger), BROKEN)
    assert await come_back("first") == "quarantined"
    await ledger.workers.drain("host", draining=True)
    assert await come_back("first") == "draining"
    assert await come_back("second") == "ready"


async def test_after_an_outage_of_redis_nothing_expires_for_one_lease(ledger, redis, lease):
    job = await submit(ledger)
    await start(ledger, job, "host", lease)
    fall_silent(redis, "host")
    redis.hset("sf:pulse", mapping={"last": 1, "back": 1})
    assert await ledger.workers.expire(gap=HOUR) == []

    redis.hincrby("sf:pulse", "back", -int(HOUR * 500))
    assert await ledger.workers.expire(gap=HOUR) == []
    assert (await record(ledger, job)).state == "running"

    redis.hincrby("sf:pulse", "back", -int(HOUR * 500))
    assert await ledger.workers.expire(gap=HOUR) == ["host"]
    assert (await record(ledger, job)).ended(1).outcome == FAULT


async def test_a_name_is_free_for_another_home_only_once_its_lease_has_run_out(ledger, redis, lease):
    twin = offer("host", home="elsewhere")
    assert not await ledger.workers.register(twin, "new")
    fall_silent(redis, "host")
    assert await ledger.workers.register(twin, "new")
    assert await ledger.workers.renew("host", lease) is None


async def test_an_idempotency_key_gives_the_same_job_or_a_conflict(ledger):
    async def keyed(command):
        spec = JobSpec(command=command, idempotency_key="k")
        return await ledger.jobs.enter("default", Submission(spec, "base@1"), SubmitSettings())

    first = await keyed("true")
    assert await keyed("true") == first.id
    with pytest.raises(Conflict, match=first.id):
        await keyed("false")


async def test_repeating_an_idempotency_key_does_not_prolong_it(ledger, redis):
    for window in (HOUR, 100 * HOUR):
        spec = JobSpec(command="true", idempotency_key="k")
        await ledger.jobs.enter(
            "default", Submission(spec, "base@1"), SubmitSettings(idempotency_window=window)
        )
    assert 0 < redis.ttl("sf:once:default:key:k") <= HOUR


async def test_a_tethers_countdown_starts_again_after_an_outage(ledger, redis):
    async def state_once_due():
        redis.zadd("sf:deadlines", {job: 0}, xx=True)
        await ledger.sandboxes.end_lifetimes()
        return (await record(ledger, job)).state

    job = await submit(ledger)
    await ledger.jobs.tether(job, "request")
    await ledger.jobs.tether(job, "request", HOUR)
    await ledger.workers.expire(gap=-1)
    assert await state_once_due() == "queued"
    redis.hset("sf:pulse", "back", 0)
    assert await state_once_due() == "cancelled"


@pytest.mark.parametrize("end", ["commit", "restart", "growth"])
async def test_memory_that_an_attempt_leaves_unused_is_free_on_its_worker_until_it_ends_or_grows(
    ledger, lease, end
):
    job = await submit(ledger)
    token, whole = await start(ledger, job, "host", lease), (await host(ledger)).used.memory
    for _ in range(2):
        await ledger.workers.renew("host", lease, unused={token: 100, "an earlier one": 50})
        assert (await host(ledger)).used.memory == whole - 100
    assert (await ledger.tenants.known((await record(ledger, job)).tenant)).used.memory == whole
    if end == "commit":
        await ledger.attempts.commit(job, token, EXIT_0)
        await ledger.workers.renew("host", lease, unused={token: 100})
    elif end == "restart":
        await ledger.workers.resign("host", lease)
        await start(ledger, job, "host", await join(ledger, "host"))
    else:
        await ledger.workers.renew("host", lease)
    assert (await host(ledger)).used.memory == (0 if end == "commit" else whole)


async def test_a_claim_says_whether_a_fault_would_be_its_last(ledger):
    lease, job, left = await join(ledger, "one"), await submit(ledger, max_faults=1), []
    for token in ("first", "second"):
        await ledger.backlog.end_backoff()
        [assignment] = await ledger.backlog.assign([Choice(job, "one")], HOUR)
        left.append((await ledger.attempts.claim(job, assignment.attempt, lease, token)).has_faults_left)
        await ledger.attempts.commit(job, token, Outcome(FAULT, "its VMM died"))
    assert (left, (await record(ledger, job)).state) == ([True, False], "errored")

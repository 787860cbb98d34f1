"""Random graphs, outcomes, faults and cancels, judged only by what a worker and a user can see."""

import random

import pytest

from sandfleet.models.batches import BatchSpec
from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger.jobs.submission import Submission, SubmitSettings
from sandfleet_store.ledger.leases.attempts import FAULT, Outcome
from sandfleet_store.ledger.scheduling.backlog import Choice
from sandfleet_store.ledger.scheduling.view import ResourceVector
from tests.support.ledger import HOUR, join

JOBS = 14
FAILURES = {"failed", "timed_out", "errored"}
LEFTOVERS = (
    "parents dependants group holders readers read_sources "
    "ended_parents unlinking next_in_line superseding start_by"
)


class Run:
    def __init__(self, ledger, lease, batch, seed):
        self.ledger, self.lease, self.batch, self.random = ledger, lease, batch, random.Random(seed)
        self.specs, self.running = {}, {}
        self.started, self.withdrawn = set(), set()

    def some(self, items, most):
        return self.random.sample(list(items), min(self.random.randint(0, most), len(items)))

    async def submit(self):
        choose = self.random.choice
        needs, sources, group = (
            self.some(self.specs, 2),
            self.some(self.specs, 1),
            choose([None, None, "a", "b"]),
        )
        spec = JobSpec(
            command="x",
            needs=needs,
            inputs=[{"source": f"job://{job}", "path": "."} for job in sources],
            when=choose([None, "failure", "always", "always"]) if needs or sources else None,
            group=group,
            supersede=bool(group) and self.random.random() < 0.2,
            volumes=[{"name": name, "path": name} for name in self.some("xyz", 2)],
            priority=choose([10, 50, 90]),
            retries=choose([0, 1]),
            max_faults=1,
            queue_timeout=choose([None, HOUR]),
        )
        submission, batch = Submission(spec, "base@1"), choose([None, self.batch])
        [job] = await self.ledger.jobs.submit_all("default", [submission], SubmitSettings(0), batch)
        if spec.supersede:
            self.withdrawn |= {each for each, other in self.specs.items() if other.group == group}
        self.specs[job.id] = spec

    async def start(self):
        """Offer a worker some jobs, whatever they wait for."""
        await self.ledger.backlog.end_backoff()
        for job in self.some(self.specs, JOBS):
            for assignment in await self.ledger.backlog.assign([Choice(job, "w")], HOUR):
                token = self.running[job] = f"{job}-{assignment.attempt}"
                assert await self.ledger.attempts.claim(job, assignment.attempt, self.lease, token)
                self.started.add(job)
                self.check_start(job, await self.states())

    async def end(self):
        for job in self.some(self.running, 2):
            state = self.random.choice(["succeeded"] * 5 + ["failed", "failed", "timed_out", FAULT])
            if job in self.withdrawn and (await self.ledger.jobs.find(None, job)).cancel:
                state = self.random.choice([state, "cancelled"])
            outcome = Outcome(state, "a cause", exit_code=1 if state == "failed" else None)
            assert await self.ledger.attempts.commit(job, self.running.pop(job), outcome)

    async def cancel(self):
        for job in self.some(self.specs, 1):
            self.withdrawn.add(job)
            await self.ledger.jobs.cancel("default", job)

    async def states(self):
        return await self.ledger.jobs.read(None, list(self.specs))

    def has_failed(self, job, states):
        """Itself, or it was skipped because a parent had."""
        parents = self.specs[job].parents if states[job].skipped else ()
        return states[job].state in FAILURES or any(self.has_failed(each, states) for each in parents)

    def may_run(self, job, states):
        spec = self.specs[job]
        if spec.when == "failure":
            return any(self.has_failed(parent, states) for parent in spec.parents)
        return spec.when == "always" or all(states[parent].state == "succeeded" for parent in spec.parents)

    def check_start(self, job, states):
        spec = self.specs[job]
        assert all(states[parent].done for parent in spec.parents), "it ran before a parent had ended"
        assert self.may_run(job, states), "it ran against its `when`"
        for other in list(self.specs)[: list(self.specs).index(job)] if spec.group else ():
            assert self.specs[other].group != spec.group or states[other].done, "it overtook one of its group"
        for other in self.started - {job}:
            shared = {each.name for each in spec.volumes} & {each.name for each in self.specs[other].volumes}
            assert not shared or states[other].done, "two hold one volume"


async def play(ledger, redis, seed):
    redis.flushall()
    await ledger.open()
    lease = await join(ledger, "w", capacity=ResourceVector(100, 100, 10**6, 10**6))
    batch, _ = await ledger.batches.open("default", BatchSpec(concurrency=2))
    run = Run(ledger, lease, batch.id, seed)
    while len(run.specs) < JOBS:
        await run.random.choices([run.submit, run.start, run.end, run.cancel], [6, 2, 2, 1])[0]()
    for _ in range(30 * JOBS):
        states = await run.states()
        if all(job.done for job in states.values()):
            break
        await run.random.choices([run.start, run.end, run.cancel], [8, 8, 1 if run.running else 0])[0]()
    else:
        pytest.fail(f"with seed {seed}, a job waits for ever")
    for job in run.specs.keys() - run.started - run.withdrawn:
        assert states[job].skipped
        parents = run.specs[job].parents
        # A job that is skipped at once for a cancel does not learn that another parent fails later.
        assert not run.may_run(job, states) or any(states[each].skipped for each in parents), (
            "it should have run"
        )
    assert [name for kind in LEFTOVERS.split() for name in redis.keys(f"sf:{kind}*")] == []
    assert (await ledger.tenants.get("default")).queued == 0


async def test_jobs_keep_to_their_parents_groups_and_volumes_and_all_end(ledger, redis):
    await play(ledger, redis, 0)  # the integration tier plays far more

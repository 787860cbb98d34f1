"""Any order of changes to a batch keeps its cap and its counts, and loses no job behind the cap."""

import random
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest

from sandfleet.errors import Pending
from sandfleet.models.batches import BatchSpec
from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger.jobs.jobs import Accepted
from sandfleet_store.ledger.jobs.submission import Submission, SubmitSettings
from sandfleet_store.ledger.leases.attempts import FAULT, Outcome
from sandfleet_store.ledger.scheduling.view import ResourceVector
from tests.support.ledger import join, start

ITEMS = [Submission(JobSpec(command=str(n), max_faults=n % 2), "base@1", occurrence=0) for n in range(12)]
SUCCESS = Outcome("succeeded", exit_code=0)
OUTCOMES = [SUCCESS, Outcome("failed", exit_code=1), Outcome(FAULT, "crashed"), Outcome("cancelled", "asked")]


class Walk:
    def __init__(self, ledger, redis, lease, dice):
        self.ledger, self.redis, self.lease, self.dice = ledger, redis, lease, dice
        self.jobs, self.tokens = {}, {}  # the latest job of each item; of the running jobs
        self.widest = 0  # a lowered cap stops no job that it has let in

    async def records(self):
        return await self.ledger.jobs.read(None, list(self.jobs.values()))

    def in_lanes(self):
        lanes = self.redis.smembers("sf:lanes")
        return sorted(job.decode() for lane in lanes for job in self.redis.zrange(b"sf:lane:" + lane, 0, -1))

    async def reopen(self):
        spec = BatchSpec(name="walk", concurrency=self.dice.randint(1, 4), max_errors=2)
        with suppress(Pending):
            self.batch = (await self.ledger.batches.open("default", spec))[0].id
            self.widest = max(spec.concurrency, len(self.in_lanes()) + len(self.tokens))

    async def add(self, numbers=None):
        numbers, before = numbers or self.dice.sample(range(len(ITEMS)), 3), await self.records()
        replies = await self.ledger.jobs.submit_all(
            "default", [ITEMS[n] for n in numbers], SubmitSettings(0), self.batch
        )
        for number, reply in zip(numbers, replies, strict=False):
            if old := isinstance(reply, Accepted) and before.get(self.jobs.get(number)):
                assert (old.id != reply.id) == (old.state == "errored") or old.state == "cancelled"
            if isinstance(reply, Accepted):
                self.jobs[number] = reply.id

    async def begin(self):
        for job in self.in_lanes()[:1]:
            self.tokens[job] = await start(self.ledger, job, "host", self.lease)

    async def end(self, outcome=None):
        if self.tokens:
            job = self.dice.choice(list(self.tokens))
            await self.ledger.attempts.commit(
                job, self.tokens.pop(job), outcome or self.dice.choice(OUTCOMES)
            )
            await self.ledger.backlog.end_backoff()

    async def cancel_job(self):
        if self.jobs:
            await self.ledger.jobs.cancel("default", self.dice.choice(list(self.jobs.values())))

    async def cancel_batch(self):
        await self.ledger.batches.cancel("default", self.batch)

    async def tend(self):
        await self.ledger.batches.advance()

    async def check(self):
        status = await self.ledger.batches.get("default", self.batch)
        assert status.counts == Counter(record.state for record in (await self.records()).values())
        assert len(self.in_lanes()) + len(self.tokens) <= self.widest
        assert (self.redis.zscore("sf:idle_batches", self.batch) is None) == bool(status.unfinished)
        assert sum(map(int, self.redis.hvals("sf:waiting_lanes:default"))) == status.counts.get("queued", 0)
        return status


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.full) for n in range(2, 40))]
)
async def test_a_batch_adds_up_after_every_change_and_always_drains(ledger, redis, seed):
    dice = random.Random(seed)
    walk = Walk(
        ledger, redis, await join(ledger, "host", capacity=ResourceVector(99, 99, 10**6, 10**6)), dice
    )
    await walk.reopen()
    steps = {walk.add: 4, walk.begin: 6, walk.end: 5, walk.tend: 3, walk.reopen: 3}
    steps |= {walk.cancel_job: 0.5, walk.cancel_batch: 1}
    for step in dice.choices(list(steps), list(steps.values()), k=120):
        await step()
        await walk.check()
    await walk.add(range(len(ITEMS)))
    await walk.tend()
    while walk.in_lanes() or walk.tokens:
        await walk.begin()
        await walk.end(SUCCESS)
    assert (await walk.check()).unfinished == 0


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, 20))])
async def test_the_counts_are_of_unfinished_jobs_and_the_last_run_of_each_item_that_was_sent(ledger, seed):
    dice, spec = random.Random(seed), BatchSpec(name="tries")
    lease = await join(ledger, "host", capacity=ResourceVector(99, 99, 10**6, 10**6))
    batch = (await ledger.batches.open("default", spec))[0].id
    states, last, sent = {}, {}, set()  # by job; the try and the job of each item; items since the recount
    for step in dice.choices(["add", "end", "recount"], [6, 5, 1], k=80):
        if step == "add":
            number, rerun = dice.randrange(4), dice.choice([0, 0, 1, 2])
            item = replace(ITEMS[number], rerun=rerun)
            [reply] = await ledger.jobs.submit_all("default", [item], SubmitSettings(0), batch)
            if reply.created or rerun >= last[number][0]:
                last[number] = rerun, reply.id
            states.setdefault(reply.id, "queued")
            sent.add(number)
        elif step == "recount":
            await ledger.batches.open("default", spec, recount=True)
            sent = {number for number, (_, job) in last.items() if states[job] == "queued"}
        elif queued := [job for job, state in states.items() if state == "queued"]:
            job = dice.choice(queued)
            states[job] = dice.choice(["succeeded", "failed", "errored"])
            await ledger.attempts.commit(job, await start(ledger, job, "host", lease), Outcome(states[job]))
        counted = {last[number][1] for number in sent} | {job for job in states if states[job] == "queued"}
        status = await ledger.batches.get("default", batch)
        assert status.counts == Counter(states[job] for job in counted)
        assert status.replaced == len(states) - len(counted)
        standings = await ledger.batches.standings(batch, list(states))
        assert {job for job, standing in standings.items() if standing == "last"} == counted


@pytest.mark.parametrize(
    ("sent", "last", "first"),
    [
        ("a0 b0 b1 a0", "a0", None),
        ("a0 b0 a0 a1", "a1", "a0"),
        ("a0 a1 b0 a0", "a1", "a0"),
        ("a0 a1 b0 b1 b2 a0 a1", "a1", "a0"),
        ("a0 a1 b0 b1 a0 b0", "b1", "b0"),
    ],
)
async def test_an_item_counts_by_its_tries_with_the_parent_that_it_has_now(ledger, sent, last, first):
    """A letter stands for the job that one line becomes with one parent, and a digit for its try."""
    lease, spec, jobs = await join(ledger, "host"), BatchSpec(name="parents"), {}
    for run in sent.split():
        batch = (await ledger.batches.open("default", spec, recount=run[1] == "0"))[0].id
        item = Submission(JobSpec(command=run[0]), "base@1", occurrence=0, rerun=int(run[1]), line="line")
        [reply] = await ledger.jobs.submit_all("default", [item], SubmitSettings(0), batch)
        if reply.created:
            jobs[run] = reply.id
            outcome = Outcome("succeeded" if run == last else "failed")
            await ledger.attempts.commit(reply.id, await start(ledger, reply.id, "host", lease), outcome)
    status = await ledger.batches.get("default", batch)
    assert (status.counts, status.replaced) == ({"succeeded": 1}, len(jobs) - 1)
    standings = await ledger.batches.standings(batch, list(jobs.values()))
    kept = {run: standings[job] for run, job in jobs.items() if standings[job] != "dropped"}
    assert kept == {last: "last"} | ({first: "earlier"} if first else {})

"""The order in which an attempt commits and releases, however it ends."""

import asyncio
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger.leases.attempts import Claim, Outcome
from sandfleet_workers.attempt.lifecycle import Attempt, AttemptSignals, run_attempt
from sandfleet_workers.attempt.meter import AttemptMeter
from sandfleet_workers.attempt.outcomes import CANCELLED, RETURNED
from sandfleet_workers.attempt.secrets import AttemptSecrets, StartRefused
from sandfleet_workers.attempt.stats import AttemptStats
from sandfleet_workers.guest import GuestError
from sandfleet_workers.masking import Masks

SUCCEEDED = Outcome("succeeded", exit_code=0)
WORKED = ["log started", "work ended", "log stopped", "usage reported"]
RELEASED = ["VM gone", "audit flushed", "closed"]


class Scripted:
    """An attempt whose parts only record what is asked of them."""

    def __init__(self, spool):
        self.steps, self.working, self.result = [], asyncio.Event(), asyncio.Future()
        claim = Claim("job", 1, "token", "tenant", JobSpec(command="true"), "base@1", None, {}, 0)
        audit = SimpleNamespace(ship=asyncio.Event().wait, flush=lambda: self.record("audit flushed"))
        stats, volumes = AttemptStats("qemu", "tcg", {}), SimpleNamespace(close=lambda: None)
        meter = AttemptMeter(lambda *_, last: self.record("usage reported"), time.monotonic, 3600)
        self.attempt = Attempt(claim, AttemptSignals(), audit, stats, spool, volumes, meter)

    async def record(self, step):
        await asyncio.sleep(0)
        self.steps.append(step)

    async def authorize(self, claim):
        return AttemptSecrets()

    async def run(self):
        self.attempt.vm = SimpleNamespace(retire=lambda: self.record("VM gone"))
        self.working.set()
        try:
            return await self.result
        finally:
            await self.record("work ended")

    @asynccontextmanager
    async def streaming(self):
        await self.record("log started")
        try:
            yield
        finally:
            await self.record("log stopped")

    async def commit(self, outcome):
        await self.record(outcome)

    async def close(self):
        await self.record("closed")

    async def start(self, *, return_on_drain=False):
        life = run_attempt(self.attempt, self.authorize, self.run, self, return_on_drain=return_on_drain)
        task = asyncio.create_task(life)
        await self.working.wait()
        return task


@pytest.fixture
async def job(tmp_path):
    return Scripted(tmp_path)


async def test_the_commit_follows_the_log_and_does_not_wait_for_the_vm_to_go(job):
    life = await job.start()
    job.result.set_result(SUCCEEDED)
    await life
    assert job.steps == [*WORKED, SUCCEEDED, *RELEASED]


async def test_a_cancel_from_the_ledger_is_committed_once_the_work_has_stopped(job):
    life = await job.start()
    job.attempt.signals.cancel.set()
    await life
    assert job.steps == [*WORKED, CANCELLED, *RELEASED]


async def test_an_abandoned_attempt_commits_nothing_and_releases_everything(job):
    life = await job.start()
    life.cancel()
    await asyncio.wait([life])
    assert (life.cancelled(), job.steps) == (True, [*WORKED[:-1], "VM gone", "usage reported", *RELEASED[1:]])


@pytest.mark.parametrize(
    ("return_on_drain", "command_started", "outcome"),
    [(True, False, RETURNED), (True, True, SUCCEEDED), (False, False, SUCCEEDED)],
)
async def test_a_drain_returns_only_a_job_that_loses_nothing(job, return_on_drain, command_started, outcome):
    life = await job.start(return_on_drain=return_on_drain)
    job.attempt.command_started = command_started
    job.attempt.signals.vacate.set()
    for _ in range(10):  # turns of the loop, in which the drain is noticed
        await asyncio.sleep(0)
    if not job.result.cancelled():
        job.result.set_result(SUCCEEDED)
    await life
    assert job.steps == [*WORKED, outcome, *RELEASED]


async def test_a_reason_that_quotes_the_guest_is_masked(job):
    life = await job.start()
    job.attempt.masks, job.attempt.command_started = Masks(["sk-live-0123456789"]), True
    job.result.set_exception(GuestError("no user sk-live-0123456789"))
    await life
    assert Outcome("failed", "no user ***") in job.steps


async def test_a_refused_attempt_gets_no_vm(job):
    async def refuse(claim):
        raise StartRefused("its secret was removed")

    await run_attempt(job.attempt, refuse, job.run, job, return_on_drain=False)
    refused = Outcome("cancelled", "its secret was removed")
    assert job.steps == ["log started", "log stopped", "usage reported", refused, "audit flushed", "closed"]

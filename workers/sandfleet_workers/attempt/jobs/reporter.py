"""Delivers the result of a job or a build. It is committed only once the log and artifacts are stored."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial

import structlog

from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger.leases.attempts import AttemptReport, Attempts, Outcome
from sandfleet_store.runtime import tracing
from sandfleet_store.runtime.aio import stop
from sandfleet_store.runtime.retries import retry_while_unavailable

from ..lifecycle import Attempt
from ..outcomes import SUSPENDED
from ..spans import note_outcome
from .artifacts import Artifacts
from .output import JobOutput

log = structlog.get_logger()


@dataclass
class JobReporter:
    _attempt: Attempt[JobSpec]
    output: JobOutput
    artifacts: Artifacts
    _ledger: Attempts
    version: dict[str, object] | None = None  # that a build has made

    @asynccontextmanager
    async def streaming(self) -> AsyncIterator[None]:
        await self.output.reopen()
        shipping = asyncio.create_task(self.output.ship())
        try:
            yield
        finally:
            await stop(shipping)

    async def commit(self, outcome: Outcome) -> None:
        job, token = self._attempt.claim.job, self._attempt.claim.token
        try:
            if outcome is not SUSPENDED:
                self.output.end()
            report = await self._store()
        except Exception as error:
            outcome = self._attempt.blame(error)
            end = partial(self._ledger.commit, job, token, outcome)
        else:
            end = partial(self._ledger.commit, job, token, outcome, report)
            if outcome is SUSPENDED:
                end = partial(self._ledger.suspend, job, token, report)
        note_outcome(outcome, self._attempt.stats.start)
        with tracing.span("commit"):
            counted = await retry_while_unavailable("the commit", end)
        log.info("attempt ended", **vars(outcome), start=self._attempt.stats.start, counted=counted)

    async def _store(self) -> AttemptReport:
        attempt, stats = self._attempt, self._attempt.stats
        with stats.phase("store"):
            listing = await self.artifacts.store()
            await self.output.store()
        if any((exported := self.artifacts.for_audit()).values()):
            attempt.audit.note("artifacts.stored", **exported)
        result = stats.result_fields() | self.output.summary() | listing
        spec = attempt.claim.spec
        cwd = (spec.cwd if spec.service else attempt.vm.state.cwd) if spec.grade and attempt.vm else None
        return AttemptReport(
            result, self.output.size, stats.metrics(spec.priority), self.version, attempt.score, cwd
        )

    async def close(self) -> None:
        with closing(self.output):
            await self.artifacts.close()

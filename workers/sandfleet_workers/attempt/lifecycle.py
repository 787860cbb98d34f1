"""The life of an attempt, be it of a job, a build or a sandbox: authorize, run, commit, release."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Protocol

import structlog

from sandfleet.models.results import Score
from sandfleet_store.ledger.leases.attempts import Claim, Outcome, Spec
from sandfleet_store.runtime import tracing
from sandfleet_store.runtime.aio import background, racing, stop, uncancellable

from ..masking import Masks
from . import outcomes
from .audit import AuditBuffer
from .meter import AttemptMeter
from .secrets import AttemptSecrets
from .stats import AttemptStats
from .vm import AttemptVm
from .volumes import AttemptVolumes

log = structlog.get_logger()

_FLUSH_WITHIN = 10.0


@dataclass(frozen=True)
class AttemptSignals:
    """What the ledger asks of a running attempt."""

    cancel: asyncio.Event = field(default_factory=asyncio.Event)
    vacate: asyncio.Event = field(default_factory=asyncio.Event)  # freeze, if it can, and free its resources
    changed: asyncio.Event = field(default_factory=asyncio.Event)  # read the sandbox's record again


@dataclass
class Attempt(Generic[Spec]):
    """What is known of one attempt so far."""

    claim: Claim[Spec]
    signals: AttemptSignals
    audit: AuditBuffer
    stats: AttemptStats
    spool: Path  # the worker's folder for files on their way in or out
    volumes: AttemptVolumes
    meter: AttemptMeter
    secrets: AttemptSecrets = field(default_factory=AttemptSecrets)
    masks: Masks = field(default_factory=Masks)
    vm: AttemptVm | None = None  # the latest: a build has one for each step
    command_started: bool = False
    score: Score | None = None  # that a grader gives
    ends_itself: bool = False  # once it is cancelled, as it has something to save first

    def blame(self, error: Exception) -> Outcome:
        if outcomes.is_bug(error):
            log.error("attempt crashed", exc_info=error)
        return outcomes.blame(error, self.claim, self.stats, self.spool, self.command_started)


class Reporter(Protocol):
    """Delivers what an attempt produces."""

    def streaming(self) -> AbstractAsyncContextManager[None]:
        """Entered for as long as the attempt works."""

    async def commit(self, outcome: Outcome) -> None: ...

    async def close(self) -> None:
        """Called last, when the VM is gone, whether or not anything was committed."""


async def run_attempt(
    attempt: Attempt[Any],
    authorize: Callable[[Claim[Any]], Awaitable[AttemptSecrets]],
    run: Callable[[], Awaitable[Outcome]],
    reporter: Reporter,
    *,
    return_on_drain: bool,
) -> None:
    """Cancelling this abandons the attempt: it commits nothing, and still releases everything."""

    async def work() -> Outcome:
        async with reporter.streaming():
            with tracing.span("authorize"):
                attempt.secrets = await authorize(attempt.claim)
            return await run()

    async with AsyncExitStack() as stack:
        stack.push_async_callback(reporter.close)
        stack.callback(attempt.volumes.close)
        shipping = asyncio.create_task(attempt.audit.ship())
        stack.push_async_callback(lambda: uncancellable(_clean_up(attempt, shipping)))
        await stack.enter_async_context(background(attempt.meter.run()))
        try:
            outcome = await _unless_interrupted(work(), attempt, return_on_drain)
        except Exception as error:
            outcome = attempt.blame(error)
        if outcome.reason:  # it may quote the guest
            outcome = replace(outcome, reason=attempt.masks.text(outcome.reason))
        await attempt.meter.close()  # first, so that a result has all its usage
        await reporter.commit(outcome)


async def _unless_interrupted(work: Awaitable[Outcome], attempt: Attempt[Any], may_return: bool) -> Outcome:
    signals = attempt.signals
    async with racing(work, signals.cancel.wait(), signals.vacate.wait()) as (working, cancelled, _):
        if not (working.done() or cancelled.done()):
            # Nothing may be awaited between this check and the end of the block, or the command could start.
            if may_return and outcomes.can_be_returned(attempt.claim.spec, attempt.command_started):
                return outcomes.RETURNED
            await asyncio.wait([working, cancelled], return_when=asyncio.FIRST_COMPLETED)
        if attempt.ends_itself:
            await asyncio.wait([working])
        return working.result() if working.done() else outcomes.CANCELLED


async def _clean_up(attempt: Attempt[Any], shipping: "asyncio.Task[None]") -> None:
    await stop(shipping)
    try:
        if attempt.vm:
            await attempt.vm.retire()
    finally:
        with suppress(TimeoutError):  # a worker that is cut off must still be able to stop
            await asyncio.wait_for(
                asyncio.gather(attempt.meter.close(), attempt.audit.flush()), _FLUSH_WITHIN
            )

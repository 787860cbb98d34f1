"""Runs a sandbox on this worker, from its start or resume to its next freeze."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace
from functools import partial

import structlog

from sandfleet.models.sandboxes import SandboxSpec
from sandfleet_store.ledger import Ledger
from sandfleet_store.ledger.jobs.record import JobRecord
from sandfleet_store.ledger.leases.attempts import Outcome
from sandfleet_store.ledger.leases.rescues import SandboxRun
from sandfleet_store.runtime import tracing
from sandfleet_store.runtime.aio import background, uncancellable
from sandfleet_store.runtime.retries import retry_while_unavailable

from ..attempt.jobs.inputs import InputCopier
from ..attempt.launcher import VmLauncher
from ..attempt.lifecycle import Attempt
from ..attempt.publisher import SnapshotPublisher
from ..attempt.spans import note_outcome
from ..attempt.vm import AttemptVm
from ..guest import GuestError
from ..vm.driver import VmFault
from .freezer import FROZEN, MOVING, SandboxFreezer
from .network import NetworkFollower
from .pause import PauseFollower
from .rescue import Rescuer

log = structlog.get_logger()


def refuse_missing_input(notice: str) -> None:
    """A job would start, and say this in its log. A sandbox has none, so nobody would know."""
    raise GuestError(f"cannot read an input: {notice}")


class SandboxRunner:
    """It is also its attempt's `Reporter`."""

    streaming = staticmethod(nullcontext)  # a sandbox has no log

    def __init__(
        self,
        attempt: Attempt[SandboxSpec],
        launcher: VmLauncher,
        inputs_for: Callable[[AttemptVm], InputCopier],
        publisher: SnapshotPublisher,
        rescuer: Rescuer,
        ledger: Ledger,
        hosted: dict[tuple[str, str], SandboxFreezer],
        scale: float,
    ) -> None:
        """While it takes calls, it is in `hosted` under its id and token."""
        self._attempt, self._launcher, self._publisher, self._rescuer = attempt, launcher, publisher, rescuer
        self._ledger, self._hosted, self._scale = ledger, hosted, scale
        self._id, self._token = attempt.claim.job, attempt.claim.token
        self._inputs_for = inputs_for
        self._kept = rescuer.disk_of(self._token)

    async def run(self) -> Outcome:
        attempt, sandboxes = self._attempt, self._ledger.sandboxes
        async with self._launcher.start(attempt) as vm, AsyncExitStack() as stack:
            await self._place_inputs(vm)
            if not (record := await self._read_record()):
                raise VmFault("the sandbox has left this worker")
            run = SandboxRun.of(record, self._token)
            network = NetworkFollower(
                attempt, vm, self._read_record, partial(self._keep_grant, run), self._scale
            )
            pause = PauseFollower(attempt.signals.vacate, self._read_record)
            freezer = SandboxFreezer(attempt, vm, network, pause, self._publisher, sandboxes, self._scale)
            await self._keep_disk(vm, run)
            stack.push_async_callback(freezer.end_requests)
            self._hosted[self._id, self._token] = freezer
            stack.callback(self._hosted.pop, (self._id, self._token))
            start = attempt.stats.start
            assert start
            go_live = partial(sandboxes.go_live, self._id, self._token, start)
            if await retry_while_unavailable("starting a sandbox", go_live):
                await self._rescuer.mark_live(self._kept)
            log.info("sandbox running", start=start)
            tracing.annotate({"sandfleet.start": start})
            tracing.end_span()  # it may now run for days, and each call has its own trace
            reporting = freezer.activity.report(freezer.mark_used, record.keep_unused)
            flushing = freezer.activity.flush_when_quiet()
            await stack.enter_async_context(
                background(reporting, flushing, network.run(), pause.run(), freezer.metrics.run())
            )
            try:
                attempt.ends_itself = attempt.volumes.are_exclusive
                return await (
                    freezer.run_until_saved() if attempt.ends_itself else freezer.run_until_frozen()
                )
            except asyncio.CancelledError:
                if not attempt.signals.cancel.is_set():
                    await uncancellable(freezer.capture_for_rescue())
                raise

    async def _place_inputs(self, vm: AttemptVm) -> None:
        """Once: a snapshot of its own has them, as its users have left them."""
        claim = self._attempt.claim
        if (claim.spec.inputs or claim.spec.files) and not (claim.resumes or claim.has_inputs):
            with tracing.span("inputs"):
                await self._inputs_for(vm).copy_in()
                await vm.machine.guest.sync()  # a disk that is rescued must have them too

    async def _read_record(self) -> JobRecord | None:
        find = partial(self._ledger.jobs.find, self._attempt.claim.tenant, self._id)
        record = await retry_while_unavailable("reading a sandbox", find)
        return record if record and record.token == self._token else None

    async def _keep_disk(self, vm: AttemptVm, run: SandboxRun) -> None:
        """Before the first call."""
        state = vm.state.model_copy(update={"session": None, "gateway": None, "command": None})
        await self._rescuer.prepare(self._kept, run, state.model_dump_json().encode())
        await vm.recorder.keep_disk(self._kept)

    async def _keep_grant(self, run: SandboxRun, record: JobRecord) -> None:
        """For the snapshot that a rescue would make."""
        await self._rescuer.update(self._kept, replace(run, grant=record.grant_text))

    async def commit(self, outcome: Outcome) -> None:
        end = partial(self._ledger.attempts.commit, self._id, self._token, outcome)
        if outcome in (FROZEN, MOVING):
            end = partial(self._ledger.sandboxes.mark_frozen, self._id, self._token, again=outcome is MOVING)
        note_outcome(outcome, self._attempt.stats.start)
        counted = await retry_while_unavailable("the commit", end)
        log.info("attempt ended", state=outcome.state, reason=outcome.reason, counted=counted)

    async def close(self) -> None:
        self._rescuer.hand_over(self._kept)

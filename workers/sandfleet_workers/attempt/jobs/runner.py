"""The attempt of a job: inputs in, the command, artifacts out."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial

import structlog

from sandfleet.models.spec import JobSpec
from sandfleet_store.histograms import observe
from sandfleet_store.ledger.leases.attempts import FAULT, AttemptReport, Claim, Outcome
from sandfleet_store.runtime.aio import stop
from sandfleet_store.runtime.retries import retry_while_unavailable
from sandfleet_templates.models import Image

from ...guest import GuestContext, GuestError, GuestLost, GuestProcess
from ...network.gateway.state import GatewayState
from ...vm.driver import VmFault
from ..host_state import SuspendedCommand
from ..lifecycle import Attempt, AttemptSignals
from ..outcomes import is_crash
from ..workshop import Workshop
from .artifacts import Artifacts
from .command import KILL_GRACE, JobCommand
from .inputs import InputCopier
from .output import JobOutput
from .unlisted_checkouts import refuse_unlisted_checkout

log = structlog.get_logger()

_SUSPENDED = Outcome("suspended")
_RETURNED = Outcome(FAULT, "its worker stopped first", anywhere=True, returned=True)
# A guest that trickles its artifacts must not keep its VM for ever.
_COLLECT_WITHIN = 900.0


def _joined(reason: str | None, more: str) -> str:
    return f"{reason}; {more}" if reason else more


def without_artifacts(outcome: Outcome, problem: str) -> Outcome:
    """A success becomes a failure, and a fault of the fleet stays one."""
    reason = _joined(outcome.reason, f"its artifacts were not all collected: {problem}")
    if outcome.state == "succeeded":
        return Outcome("failed", reason)
    return replace(outcome, reason=reason)


class JobAttempt(Attempt[JobSpec]):
    def __init__(self, shop: Workshop, claim: Claim[JobSpec], orders: AttemptSignals) -> None:
        super().__init__(shop, claim, orders)
        self._scale = shop.fleet.settings.deadline_scale
        self._output = JobOutput(shop.fleet, claim, shop.spool)
        self._artifacts = Artifacts(shop.fleet, claim, shop.spool)
        self._suspends_all = shop.fleet.settings.drain_suspends_all
        self._begun = bool(claim.origin and claim.origin.own)  # its command
        self._disturbed = False

    async def run(self) -> None:
        async with AsyncExitStack() as stack:
            stack.callback(self._output.close)
            stack.push_async_callback(self._artifacts.close)
            await super().run()

    async def _work(self) -> Outcome:
        await self._output.reopen()
        async with AsyncExitStack() as stack:
            stack.push_async_callback(stop, asyncio.create_task(self._output.ship()))
            if not self._suspends_all:
                return await super()._work()
            work, vacate = (
                asyncio.create_task(super()._work()),
                asyncio.create_task(self._orders.vacate.wait()),
            )
            for task in (vacate, work):
                stack.push_async_callback(stop, task)
            await asyncio.wait([work, vacate], return_when=asyncio.FIRST_COMPLETED)
            return _RETURNED if self._can_be_returned() and not work.done() else await work

    def _can_be_returned(self) -> bool:
        """Whether it loses nothing by starting again, so that a drain need not wait for it."""
        return not self._begun

    def _blame(self, error: BaseException) -> Outcome:
        """Only a command that ran can have failed."""
        outcome = super()._blame(error)
        if self._begun and is_crash(error):
            return replace(outcome, state="failed", reason=f"the guest brought its VM down: {error}")
        if outcome.state == "failed" and not self._begun:
            return replace(outcome, state="errored", reason=f"the command never ran: {error}")
        return outcome

    def _starved(self) -> float:
        return self._machine.guest.channel.starved() if "start" in self._facts else 0.0

    async def _use(self) -> Outcome:
        context = GuestContext(self._defaults.cwd, self._defaults.user)
        command = await self._begin(context)
        with self._phase("run"):
            vacate = self._orders.vacate if self._spec.may_be_preempted or self._suspends_all else None
            while not (outcome := await self._watch(command, vacate)):
                if await self._suspend(command):
                    return _SUSPENDED
                vacate = None
        await self._tell(self._ledger.attempts.unmark_preemptible)
        if self._disturbed and outcome.state == "failed":
            event = "a suspension that cut its connections, or outlasted its minted secrets"
            reason = _joined(outcome.reason, f"it exited with {outcome.exit_code} after {event}")
            outcome = Outcome(FAULT, reason, outcome.exit_code, anywhere=True)
        if outcome.state == "timed_out":
            with suppress(GuestLost):
                await self._machine.pause()  # raises a fault if it was the VMM that hung, and not the command
                await self._machine.resume()
        if self._spec.artifacts:
            outcome = await self._collect(command.process, context, outcome)
        if self._is_kept(outcome) and (cause := await self._freeze()):
            outcome = replace(outcome, reason=_joined(outcome.reason, f"its VM was not kept: {cause}"))
        return outcome

    async def _begin(self, context: GuestContext) -> JobCommand:
        spec, guest, gate = self._spec, self._machine.guest, self._shop.gate
        inputs = InputCopier(self._shop, self._claim, self._machine, context)
        watched = partial(JobCommand, output=self._output, gate=gate, timeout=spec.timeout, scale=self._scale)
        watched = partial(watched, spares_detached=spec.after != "destroy")
        saved = self._state.command
        self._output.begin(self._masks, saved.output if saved else None)
        if saved:
            self._notice("resumed")
            self._disturbed = saved.disturbed or self._has_lost_contact()
            await self._tell(self._ledger.attempts.mark_preemptible)
            return watched(
                guest.process(saved.number, stdin=inputs.stdin(saved.input_offset)), saved.seconds_left
            )
        if inputs.has_checkout and not self._state.lists_checkouts:
            await refuse_unlisted_checkout(self._shop.fleet, self._claim.tenant, spec.from_)
            self._state.lists_checkouts = guest.replaces_checkouts
        with self._phase("inputs"):
            await inputs.copy_in()
        self._begun = True
        await self._tell(self._ledger.attempts.mark_preemptible)
        await gate.passage()
        process = await guest.spawn(
            context, spec.argv, env=self._defaults.env, pids=spec.pids, stdin=inputs.stdin()
        )
        return watched(process, spec.timeout)

    async def _watch(self, command: JobCommand, vacate: asyncio.Event | None) -> Outcome | None:
        try:
            return await command.watch(vacate)
        except GuestError:  # the guest could not set it up
            self._begun = command.has_written
            raise

    def _has_lost_contact(self) -> bool:
        """After a suspension. A job that is preemptible has agreed to that."""
        cut = self._state.gateway and GatewayState.load(self._state.gateway).connections
        return not self._spec.may_be_preempted and bool(
            cut or any(each.secret.minter for each in self._secrets.opened)
        )

    async def _tell(self, change: Callable[[str, str], Awaitable[None]]) -> None:
        """A job can give way at once only while its command runs, so only then is it on offer."""
        if self._spec.may_be_preempted:
            await retry_while_unavailable(
                "telling the scheduler", lambda: change(self._claim.job, self._claim.token)
            )

    async def _suspend(self, command: JobCommand) -> bool:
        def state() -> SuspendedCommand:
            return SuspendedCommand(
                number=command.process.number,
                input_offset=command.process.input_offset,
                seconds_left=command.seconds_left,
                output=self._output.state(),
                disturbed=self._disturbed,
            )

        # Paused, it is not asked to flush its disk first. Nobody opens this disk alone, and at a low
        # priority the flush could keep the urgent job waiting.
        await self._machine.pause()
        try:
            snapshot = await self._capture(command=state)
        except VmFault as error:
            if self._suspends_all and self._spec.max_faults and not self._spec.may_be_preempted:
                raise  # the drain need not wait for a job that may start again
            log.warning("cannot be suspended, and runs on", cause=str(error))
            await self._shop.gate.passage()
            await self._machine.resume()
            await self._tell(self._ledger.attempts.unmark_preemptible)
            return False
        self._notice("suspended; it will go on from here")
        await self._vacate(snapshot)
        return True

    def _is_kept(self, outcome: Outcome) -> bool:
        again = outcome.state == "failed" and outcome.exit_code and not self._claim.last_try
        if again or outcome.state == FAULT:
            return False
        after = self._spec.after
        return after == "freeze" or (after == "freeze-on-failure" and outcome.state != "succeeded")

    async def _freeze(self) -> str | None:
        """Return why it could not be. The command has run, so that is no reason to run it again."""
        if failure := self._machine.guest.channel.failure:
            return str(failure)
        tenant = await retry_while_unavailable(
            "reading a quota", lambda: self._ledger.tenants.get(self._claim.tenant)
        )
        assert tenant
        if cause := await retry_while_unavailable(
            "reading a quota", lambda: self._ledger.snapshots.over_quota(tenant)
        ):
            return cause
        try:
            snapshot = await self._capture()
        except (VmFault, GuestLost) as error:
            return str(error)
        try:
            self._retire()
            await self._publish(snapshot)
        finally:
            snapshot.release()
        return None

    async def _collect(self, process: GuestProcess, context: GuestContext, outcome: Outcome) -> Outcome:
        limit, guest = partial(self._shop.gate.limit, starved=self._starved), self._machine.guest
        with self._phase("artifacts"):
            try:
                # What the command left running could change the files while they are read. A VM that is
                # kept keeps it all the same: starting servers is what a set-up job is for.
                still = self._is_kept(outcome) or await limit(KILL_GRACE * self._scale, process.kill())
                if still and await limit(
                    _COLLECT_WITHIN * self._scale, self._artifacts.collect(guest, context, self._masks)
                ):
                    return outcome
                problem = "the guest took too long"
            except (GuestLost, GuestError) as error:
                problem = str(error)
        return without_artifacts(outcome, problem)

    def _notice(self, line: str) -> None:
        self._output.notice(line)

    def _environment(self, image: Image) -> dict[str, str]:
        claim = self._claim
        traced = {"TRACEPARENT": claim.traceparent} if claim.traceparent else {}
        own = {"SANDFLEET_JOB_ID": claim.job, "SANDFLEET_ATTEMPT": str(claim.attempt)}
        return {**image.env, **traced, **own, **self._granted_env, **self._spec.env}

    async def _conclude(self, outcome: Outcome) -> None:
        attempts, job, token = self._ledger.attempts, self._claim.job, self._claim.token
        try:
            if outcome is not _SUSPENDED:
                self._output.end()
            report = await self._store()
        except Exception as error:
            outcome = self._blame(error)
            end = partial(attempts.commit, job, token, outcome)
        else:
            end = partial(attempts.commit, job, token, outcome, report)
            if outcome is _SUSPENDED:
                end = partial(attempts.suspend, job, token, report)
        counted = await retry_while_unavailable("the commit", end)
        log.info("attempt ended", **vars(outcome), start=self._facts.get("start"), counted=counted)

    async def _store(self) -> AttemptReport:
        with self._phase("store"):
            listing = await self._artifacts.store()
            await self._output.store()
        counts = observe("wait", self._spec.priority, self._claim.waited)
        for phase, seconds in self._seconds.items():
            counts |= observe("phase", phase, seconds)
        if start := self._facts.get("start"):
            counts[f"starts|{start}"] = 1
        if any((exported := self._artifacts.for_audit()).values()):
            self._witness.note("artifacts.stored", **exported)
        timings = {phase: round(seconds * 1000, 1) for phase, seconds in self._seconds.items()}
        result = {**self._facts, **self._output.summary(), **listing, "timings": timings}
        return AttemptReport(result, self._output.size, counts)

"""Runs a job in its VM: inputs in, the command, artifacts out."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial

from sandfleet.models.results import VM_NOT_KEPT
from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger.leases.attempts import FAULT, Outcome

from ...guest import GuestError, GuestLost, GuestProcess
from ...host.lease_gate import LeaseGate
from ...network.gateway.state import GatewayState
from .. import outcomes
from ..launcher import VmLauncher
from ..lifecycle import Attempt
from ..score import NoScore, read_score_file, score_of
from ..vm import AttemptVm
from ..volumes import VolumesNotSaved
from .artifacts import Artifacts
from .command import KILL_GRACE, JobCommand
from .freezer import JobFreezer
from .inputs import InputCopier
from .output import JobOutput

# A guest that trickles its artifacts must not keep its VM for ever.
_COLLECT_WITHIN, _SCORE_WITHIN = 900.0, 60.0


class JobRunner:
    def __init__(
        self,
        attempt: Attempt[JobSpec],
        launcher: VmLauncher,
        inputs_for: Callable[[AttemptVm], InputCopier],
        output: JobOutput,
        artifacts: Artifacts,
        freezer: JobFreezer,
        gate: LeaseGate,
        scale: float,
    ) -> None:
        self._attempt, self._spec, self._launcher = attempt, attempt.claim.spec, launcher
        self._inputs_for, self._output, self._artifacts = inputs_for, output, artifacts
        self._freezer, self._gate, self._scale = freezer, gate, scale
        attempt.command_started = attempt.claim.resumes

    async def run(self) -> Outcome:
        attempt = self._attempt
        async with self._launcher.start(attempt, self._output.notice) as vm:
            command = await self._start_command(vm)
            with attempt.stats.phase("run"):
                vacate = attempt.signals.vacate if self._freezer.may_suspend else None
                while not (outcome := await self._watch(command, vacate)):
                    if await self._freezer.suspend(vm, command):
                        return outcomes.SUSPENDED
                    vacate = None
            await self._freezer.set_preemptible(False)
            if command.disturbed:
                outcome = outcomes.after_disturbance(outcome)
            if outcome.state == "timed_out":
                with suppress(GuestLost):  # this raises a fault if it was the VMM that hung, not the command
                    await vm.machine.pause()
                    await vm.machine.resume()
            if self._spec.artifacts:
                outcome = await self._collect(vm, command.process, outcome)
            if self._spec.volumes and outcomes.is_final(outcome, attempt.claim):
                outcome = await self._save_volumes(vm, outcome)
            if attempt.claim.graded and outcome.exit_code is not None and outcome.state != FAULT:
                outcome = await self._read_score(vm, outcome)
            lasting = outcomes.keeps_vm(outcome, attempt.claim)
            graded = self._spec.grades_its_vm and outcomes.is_final(outcome, attempt.claim)
            if (lasting or graded) and (cause := await self._freezer.keep(vm, lasting=lasting)):
                outcome = outcomes.with_reason(outcome, f"{VM_NOT_KEPT}: {cause}")
            return outcome

    async def _start_command(self, vm: AttemptVm) -> JobCommand:
        spec, guest, saved, inputs = self._spec, vm.machine.guest, vm.state.command, self._inputs_for(vm)
        self._output.begin(self._attempt.masks, saved.output if saved else None)
        if saved:
            self._output.notice("resumed")
            await self._freezer.set_preemptible(True)
            process = guest.process(saved.number, stdin=inputs.stdin(saved.input_offset))
        else:
            with self._attempt.stats.phase("inputs"):
                await inputs.copy_in()
            self._attempt.command_started = True
            await self._freezer.set_preemptible(True)
            await self._gate.wait_open()
            process = await guest.spawn(
                vm.defaults.context(), spec.argv, env=vm.defaults.env, pids=spec.pids, stdin=inputs.stdin()
            )
        command = JobCommand(process, spec, self._output, self._gate, self._scale)
        if saved:
            command.seconds_left = saved.seconds_left
            command.disturbed = saved.disturbed or self._lost_contact(vm)
        return command

    def _lost_contact(self, vm: AttemptVm) -> bool:
        """Through a suspension. A job that is preemptible has agreed to that."""
        cut = vm.state.gateway and GatewayState.load(vm.state.gateway).connections
        minted = any(each.secret.minter for each in self._attempt.secrets.opened)
        return not self._spec.may_be_preempted and bool(cut or minted)

    async def _watch(self, command: JobCommand, vacate: asyncio.Event | None) -> Outcome | None:
        try:
            return await command.watch(vacate)
        except GuestError:  # the guest could not set it up
            self._attempt.command_started = command.has_written
            raise

    async def _read_score(self, vm: AttemptVm, outcome: Outcome) -> Outcome:
        attempt, guest = self._attempt, vm.machine.guest

        async def read() -> None:
            text = await read_score_file(guest, vm.defaults.context(), attempt.claim)
            attempt.score = score_of(text, outcome, attempt.masks)

        try:
            if not await self._gate.limit(_SCORE_WITHIN * self._scale, read(), guest.channel.starved):
                raise NoScore("the guest took too long to give its score")
        except (NoScore, GuestLost, GuestError) as error:
            return outcomes.undelivered(outcome, str(error))
        return outcome

    async def _save_volumes(self, vm: AttemptVm, outcome: Outcome) -> Outcome:
        attempt = self._attempt
        with attempt.stats.phase("volumes"):
            try:
                async with AsyncExitStack() as still:
                    await attempt.volumes.read_changes(
                        vm, attempt.masks, still, with_caches=outcome.state == "succeeded"
                    )
                await attempt.volumes.stage()
            except VolumesNotSaved as error:
                return outcomes.undelivered(outcome, str(error))
        return outcome

    async def _collect(self, vm: AttemptVm, process: GuestProcess, outcome: Outcome) -> Outcome:
        attempt, guest = self._attempt, vm.machine.guest
        limit = partial(self._gate.limit, starved=guest.channel.starved)
        collect = partial(self._artifacts.collect, guest, vm.defaults.context(), attempt.masks)
        with attempt.stats.phase("artifacts"):
            try:
                # What the command left running could change the files while they are read. A VM that is
                # kept keeps it all the same: starting servers is what a set-up job is for.
                kept = outcomes.keeps_vm(outcome, attempt.claim) or outcomes.grades_its_processes(self._spec)
                settled = kept or await limit(KILL_GRACE * self._scale, process.kill())
                if settled and await limit(_COLLECT_WITHIN * self._scale, collect()):
                    return outcome
                problem = "the guest took too long"
            except (GuestLost, GuestError) as error:
                problem = str(error)
        return outcomes.without_artifacts(outcome, problem)

"""Runs a job's command in its guest, under the host's clock."""

import asyncio
import signal
from contextlib import suppress

from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger.leases.attempts import Outcome
from sandfleet_store.runtime.aio import stop

from ...guest import Exit, GuestError, GuestLost, GuestProcess
from ...host.lease_gate import LeaseGate
from ..host_state import SuspendedCommand
from ..outcomes import grades_its_processes
from .output import JobOutput

# How long a guest gets to kill a command and hand over its last output.
KILL_GRACE = 15.0


class JobCommand:
    def __init__(
        self, process: GuestProcess, spec: JobSpec, output: JobOutput, gate: LeaseGate, scale: float
    ) -> None:
        self.process, self.seconds_left = process, spec.timeout
        self.has_written = self.disturbed = False
        self._spec, self._output, self._gate, self._grace = spec, output, gate, KILL_GRACE * scale

    def save(self) -> SuspendedCommand:
        return SuspendedCommand(
            number=self.process.number,
            input_offset=self.process.input_offset,
            seconds_left=self.seconds_left,
            output=self._output.state(),
            disturbed=self.disturbed,
        )

    async def watch(self, vacate: asyncio.Event | None) -> Outcome | None:
        """Return None if `vacate` is set first. Output then stays unread, so none is logged twice."""
        process, starved = self.process, self.process.starved
        ending = asyncio.create_task(self._drain())
        vacating = asyncio.create_task((vacate or asyncio.Event()).wait())
        try:
            self.seconds_left = await self._gate.spend(self.seconds_left, ending, vacating, starved=starved)
            if ending.done():
                return _outcome_of(ending.result())
            if self.seconds_left > 0:
                return None
            with suppress(GuestLost, GuestError):  # the time was up first
                # In a VM that may be kept, only its process group is killed, and what it detached lives on.
                kept = self._spec.after != "destroy" or grades_its_processes(self._spec)
                kill = process.signal(signal.SIGKILL) if kept else process.kill()
                if await self._gate.limit(self._grace, kill, starved):
                    await self._gate.within(self._grace, ending, starved)
            return Outcome("timed_out", f"the command ran past its timeout of {self._spec.timeout:g} s")
        finally:
            vacating.cancel()
            await stop(ending)

    async def _drain(self) -> Exit:
        async for stream, data in self.process.output():
            self.has_written = True
            self._output.write(stream, data)
        return await self.process.wait()


def _outcome_of(end: Exit) -> Outcome:
    if end.code == 0:
        return Outcome("succeeded", exit_code=0)
    by_signal = end.signal and f"ended by signal {end.signal} ({signal.strsignal(end.signal)})"
    return Outcome("failed", end.reason or by_signal or None, end.code)

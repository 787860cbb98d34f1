"""Run a job's command in its guest, under the host's clock."""

import asyncio
import signal
from contextlib import suppress

from sandfleet_store.ledger.leases.attempts import Outcome
from sandfleet_store.runtime.aio import stop

from ...guest import Exit, GuestError, GuestLost, GuestProcess
from ...host.lease_gate import LeaseGate
from .output import JobOutput

# How long a guest gets to kill a command and hand over its last output.
KILL_GRACE = 15.0


class JobCommand:
    def __init__(
        self,
        process: GuestProcess,
        seconds_left: float,
        *,
        output: JobOutput,
        gate: LeaseGate,
        timeout: float,
        scale: float,
        spares_detached: bool = False,
    ) -> None:
        """With `spares_detached`, a timeout kills only its process group."""
        self.process, self.seconds_left = process, seconds_left
        self.has_written = False
        self._spares_detached = spares_detached
        self._output, self._gate, self._timeout, self._grace = output, gate, timeout, KILL_GRACE * scale

    async def watch(self, vacate: asyncio.Event | None) -> Outcome | None:
        """Return None if `vacate` is set first. Output then stays unread, so none is logged twice."""
        ending, vacating = (
            asyncio.create_task(self._drain()),
            asyncio.create_task((vacate or asyncio.Event()).wait()),
        )
        try:
            starved = self.process.starved
            self.seconds_left = await self._gate.spend(self.seconds_left, ending, vacating, starved=starved)
            if ending.done():
                return _judge(ending.result())
            if self.seconds_left > 0:
                return None
            with suppress(GuestLost, GuestError):  # the time was up first
                kill = self.process.signal(signal.SIGKILL) if self._spares_detached else self.process.kill()
                if await self._gate.limit(self._grace, kill, starved):
                    await self._gate.within(self._grace, ending, starved)
            return Outcome("timed_out", f"the command ran past its timeout of {self._timeout:g} s")
        finally:
            vacating.cancel()
            await stop(ending)

    async def _drain(self) -> Exit:
        async for stream, data in self.process.output():
            self.has_written = True
            self._output.write(stream, data)
        return await self.process.wait()


def _judge(end: Exit) -> Outcome:
    if end.code == 0:
        return Outcome("succeeded", exit_code=0)
    by_signal = end.signal and f"ended by signal {end.signal} ({signal.strsignal(end.signal)})"
    return Outcome("failed", end.reason or by_signal or None, end.code)

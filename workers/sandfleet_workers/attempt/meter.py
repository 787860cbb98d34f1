"""What an attempt's VMs use while they are its own, reported to the ledger as totals so far."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial, reduce

from sandfleet_store.ledger.accounts.amounts import Amounts, JobUsage
from sandfleet_store.runtime.retries import log_and_continue, retry_while_unavailable

from ..vm.machine import Machine
from ..vm.process.usage import VmUsage
from .egress import Egress


@dataclass(frozen=True)
class _MeteredVm:
    machine: Machine
    egress: Egress
    since: float
    before: VmUsage  # which the attempt did not cause

    def read(self, now: float) -> JobUsage:
        used, before, (sent, received) = self.machine.usage(), self.before, self.egress.sent_and_received
        amounts = Amounts(
            cpu_ms=round((used.cpu_seconds - before.cpu_seconds) * 1000),
            memory_mib_ms=round(self.machine.spec.shape.memory * (now - self.since) * 1000),
            sent_bytes=sent,
            received_bytes=received,
        )
        read = used.disk_read_bytes - before.disk_read_bytes
        written = used.disk_written_bytes - before.disk_written_bytes
        return JobUsage(amounts, read, written, used.peak_memory_bytes)


class AttemptMeter:
    def __init__(
        self, report: Callable[..., Awaitable[None]], clock: Callable[[], float], every: float
    ) -> None:
        """`report` takes a `JobUsage` and `last`. `clock` stands still while no guest may run."""
        self._report, self._clock, self._every = report, clock, every
        self._running: dict[Machine, _MeteredVm] = {}
        self._ended = JobUsage()
        self._closed = False

    def start(self, machine: Machine, egress: Egress, booted_at: float | None = None) -> None:
        """From now on, or with its boot: only one that was booted for this attempt alone has `booted_at`."""
        if booted_at is None:
            self._running[machine] = _MeteredVm(machine, egress, self._clock(), machine.usage())
        else:
            self._running[machine] = _MeteredVm(machine, egress, booted_at, VmUsage())

    def stop(self, machine: Machine) -> None:
        self._ended = self._ended.plus(self._running.pop(machine).read(self._clock()))

    def read(self) -> JobUsage:
        return reduce(
            JobUsage.plus, (each.read(self._clock()) for each in self._running.values()), self._ended
        )

    async def run(self) -> None:
        """Until cancelled. A report that fails is made up for by the next."""
        while True:
            await asyncio.sleep(self._every)
            with log_and_continue("reporting usage"):
                await self._report(self.read(), last=False)

    async def close(self) -> None:
        """Make the last report, unless that is done."""
        if not self._closed:
            with log_and_continue("reporting usage"):
                await retry_while_unavailable(
                    "reporting usage", partial(self._report, self.read(), last=True)
                )
                self._closed = True

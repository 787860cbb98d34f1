"""Watches what sandboxes really use of their memory, on a worker that overcommits it."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

import structlog

from sandfleet_store.runtime.aio import wait_cancelled

from ..guest import GuestLost
from ..host.capacity import host_cpus
from ..host.overcommit import Overcommit, SandboxUse
from ..pool.warm_pool import WarmPool
from ..vm.driver import VmFault
from ..vm.machine import Machine
from ..vm.process.usage import private_mebibytes
from .freezer import SandboxFreezer

log = structlog.get_logger()

_EVERY = 0.04


class MemoryGuard:
    def __init__(
        self, sandboxes: Mapping[tuple[str, str], SandboxFreezer], pool: WarmPool, capacity: int
    ) -> None:
        """`sandboxes` are those that take calls, by id and token."""
        self.on_change: Callable[[], None] = lambda: None
        self.unused: dict[str, int] = {}  # MiB that others may have, by token
        self._sandboxes, self._pool = sandboxes, pool
        self._policy = Overcommit(capacity, host_cpus())
        self._hosted: dict[str, SandboxFreezer] = {}
        self._leaving_since: dict[str, float] = {}
        self._announced = 0
        self._withheld: set[Machine] = set()
        self._switching: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        try:
            while True:
                self._check()
                await asyncio.sleep(_EVERY)
        finally:
            for task in self._switching:
                task.cancel()
            await wait_cancelled(self._switching)

    def _check(self) -> None:
        # One that takes calls no more has its VM for a moment yet, and has not grown by closing.
        seen = self._hosted | {token: each for (_, token), each in self._sandboxes.items()}
        hosted = self._hosted = {token: each for token, each in seen.items() if not each.machine.is_destroyed}
        now, since = time.monotonic(), self._leaving_since
        self._leaving_since = {
            token: since.get(token, now) for token, each in hosted.items() if each.is_vacating
        }
        uses = {token: _use_of(each, now, self._leaving_since.get(token)) for token, each in hosted.items()}
        self.unused, freeze, stop = self._policy.judge(self._pool.reserved_memory, uses)
        for token in freeze:
            log.warning("memory is short; a sandbox is frozen", job=hosted[token].id, used=uses[token].used)
            hosted[token].vacate()
        withheld = {hosted[token].machine for token in stop}
        for machine in withheld ^ self._withheld:
            self._switching.add(task := asyncio.create_task(_withhold(machine, machine in withheld)))
            task.add_done_callback(self._switching.discard)
        self._withheld = withheld
        if abs((total := sum(self.unused.values())) - self._announced) >= self._policy.margin / 4:
            self._announced = total
            self._pool.set_unused_memory(total)
            self.on_change()


def _use_of(sandbox: SandboxFreezer, now: float, leaving_since: float | None) -> SandboxUse:
    machine, used = sandbox.machine, 0
    if machine.alive:
        with suppress(OSError):  # it has just ended
            used = private_mebibytes(machine.pid)
    leaving_for = None if leaving_since is None else now - leaving_since
    return SandboxUse(machine.spec.shape.memory, used, sandbox.activity.idle_for(), leaving_for)


async def _withhold(machine: Machine, is_withheld: bool) -> None:
    with suppress(VmFault, GuestLost):  # its sandbox learns of that by itself
        await machine.withhold(is_withheld)

"""Runs templates' prime commands in pooled VMs, with CPU time that nothing else wants."""

import asyncio
import time
from contextlib import suppress

import structlog

from sandfleet_store.runtime.aio import racing, stop, uncancellable

from ..guest import GuestError, GuestLost
from ..host.idle_cpus import IdleCpus
from ..jail import cgroups
from ..vm import startup
from ..vm.driver import VmFault
from ..vm.machine import Machine

log = structlog.get_logger()

_LONGEST = 30.0  # seconds for one VM
_LOOK_FOR = 0.1


class Primer:
    """Each process of a VMM has its own page tables and translated code, which no snapshot can hold."""

    def __init__(self, deadline_scale: float) -> None:
        self._longest = _LONGEST * deadline_scale
        self._tasks: dict[Machine, asyncio.Task[None]] = {}
        self._job_came = asyncio.Event()
        self._looking = asyncio.Lock()  # so that one spare CPU lets one VM go on

    def __len__(self) -> int:
        return len(self._tasks)

    def add(self, machine: Machine) -> None:
        """A paused one. It stays ready for a job all along."""
        if machine.image.startup.prime:
            self._tasks[machine] = task = asyncio.create_task(self._prime(machine))
            task.add_done_callback(lambda _: self._tasks.pop(machine))

    async def remove(self, machine: Machine) -> None:
        """Then nothing is left of its priming, or it is no longer alive. It may be running."""
        if task := self._tasks.get(machine):
            await stop(task)

    def give_way(self) -> None:
        """A job has arrived, which gets its choice of CPUs first."""
        came, self._job_came = self._job_came, asyncio.Event()
        came.set()

    async def _prime(self, machine: Machine) -> None:
        await self._spare_cpu()
        restore_weight = cgroups.scale_weight(machine.pid, cgroups.BACKGROUND)
        with suppress(VmFault, GuestLost):  # the pool finds it dead
            priming = asyncio.create_task(startup.prime(machine.guest, machine.image))
            try:
                await self._run_in_gaps(machine, priming)
            finally:
                restore_weight()
                await uncancellable(self._end(machine, priming))
            await uncancellable(machine.prime())
            await machine.pause()

    async def _run_in_gaps(self, machine: Machine, priming: "asyncio.Task[None]") -> None:
        left = self._longest
        while True:
            job_came, began = self._job_came, time.monotonic()
            await machine.resume()
            async with racing(asyncio.wait([priming], timeout=left), job_came.wait()) as (waiting, _):
                if waiting.done():
                    return
            left -= time.monotonic() - began
            await machine.pause()
            await self._spare_cpu()

    async def _end(self, machine: Machine, priming: "asyncio.Task[None]") -> None:
        if priming.done() and isinstance(error := priming.exception(), GuestError):
            log.info("a pooled VM was not fully primed", template=machine.image.ref, cause=str(error))
        try:
            await machine.resume()
        finally:
            await stop(priming)

    async def _spare_cpu(self) -> None:
        async with self._looking:
            idle = IdleCpus()
            while True:
                await asyncio.sleep(_LOOK_FOR)
                if idle.has_spare():
                    return

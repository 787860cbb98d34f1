"""Whether this worker's guests may run, and the time for which they did."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from sandfleet_store.runtime.aio import stop

from ..vm.driver import VmFault
from ..vm.machine import Machine

_STEP = 0.5
Starved = Callable[[], float]  # the seconds in all for which a guest has waited for a CPU


class LeaseGate:
    """Open while the lease is safe. Once it may have passed to another worker, no guest here may act."""

    def __init__(self) -> None:
        self._opened, self._closed = asyncio.Event(), asyncio.Event()
        self._closed_at: float | None = None
        self._closed_for = 0.0
        self.open()

    @property
    def is_open(self) -> bool:
        return self._opened.is_set()

    def clock(self) -> float:
        """Seconds on a clock that stands still while the gate is closed."""
        return (time.monotonic() if self._closed_at is None else self._closed_at) - self._closed_for

    def open(self) -> None:
        if self._closed_at is not None:
            self._closed_for, self._closed_at = self._closed_for + time.monotonic() - self._closed_at, None
        self._closed.clear()
        self._opened.set()

    def close(self) -> None:
        self._closed_at = self._closed_at or time.monotonic()
        self._opened.clear()
        self._closed.set()

    async def wait_open(self) -> None:
        await self._opened.wait()

    async def control(self, machine: Machine) -> None:
        """Pause and resume `machine` with the gate, until cancelled."""
        try:
            while True:
                await self._closed.wait()
                await machine.pause()
                await self._opened.wait()
                await machine.resume()
        except VmFault as fault:  # otherwise its job would sit out its timeout, and be blamed for that
            machine.guest.channel.abort(fault)

    async def spend(self, seconds: float, *works: "asyncio.Future[Any]", starved: Starved) -> float:
        """Wait for the first of `works` for that much running time, and return what is left of it.

        Time behind a closed gate is not the job's, nor is time for which this process itself was stalled,
        or its guest was starved.
        """
        while seconds > 0 and not any(work.done() for work in works):
            step, before, was_starved = min(seconds, _STEP), time.monotonic(), starved()
            await asyncio.wait(works, timeout=step, return_when=asyncio.FIRST_COMPLETED)
            if self.is_open:
                ran = time.monotonic() - before - max(starved() - was_starved, 0)
                seconds -= min(max(ran, 0), 2 * _STEP)
        return seconds

    async def within(self, seconds: float, work: "asyncio.Future[Any]", starved: Starved) -> bool:
        """Whether `work` ends within that much running time."""
        await self.spend(seconds, work, starved=starved)
        return work.done()

    async def limit(self, seconds: float, work: Awaitable[Any], starved: Starved) -> bool:
        """Like `within`, but cancel `work` when the time is up, and raise what it raises."""
        task = asyncio.ensure_future(work)
        try:
            if ended := await self.within(seconds, task, starved):
                task.result()
            return ended
        finally:
            await stop(task)

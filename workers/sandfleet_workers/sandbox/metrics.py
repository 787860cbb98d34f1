"""Samples what a sandbox uses, but only while somebody asks. None of this counts as a use of it."""

import asyncio
import math
import time
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime

from sandfleet.errors import InvalidRequest
from sandfleet.models.sandboxes import MetricsSample, SandboxMetrics

from ..guest import GuestError, GuestLost
from ..guest.facts import GuestCounters
from ..vm.driver import VmFault
from .session.session import SandboxSession

_EVERY = 5.0
_KEPT = 720
_GOES_ON_FOR = 900.0  # after the last request
_FIRST_INTERVAL = 0.25  # the use of a CPU takes two readings
_ANSWER_WITHIN = 10.0


def sample_of(before: GuestCounters, now: GuestCounters, at: datetime) -> MetricsSample:
    ticks, idle = now.ticks - before.ticks, now.idle_ticks - before.idle_ticks
    busy = min(max(1 - idle / ticks, 0.0), 1.0) if ticks > 0 else 0.0
    sizes = now.model_dump(exclude={"ticks", "idle_ticks"})
    return MetricsSample(at=at, cpu_percent=round(100 * busy, 2), **sizes)


class MetricsSampler:
    def __init__(self, session: SandboxSession) -> None:
        self._session = session
        self._samples = deque[MetricsSample](maxlen=_KEPT)
        self._until = -math.inf
        self._wanted, self._is_current = asyncio.Event(), asyncio.Event()
        self._refusal: str | None = None

    async def read(self) -> SandboxMetrics:
        """If it was not sampling, this waits for the first sample."""
        self._until = time.monotonic() + _GOES_ON_FOR
        self._wanted.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._is_current.wait(), _ANSWER_WITHIN)
        if self._refusal:
            raise InvalidRequest(self._refusal)
        return SandboxMetrics(samples=list(self._samples))

    async def run(self) -> None:
        """Until cancelled."""
        with suppress(GuestLost, VmFault):
            while True:
                await self._wanted.wait()
                await self._sample_while_wanted()
                self._wanted.clear()
                self._is_current.clear()

    async def _sample_while_wanted(self) -> None:
        before, interval = await self._counters(), _FIRST_INTERVAL
        while time.monotonic() < self._until:
            await asyncio.sleep(interval)
            now = await self._counters()
            if before and now:
                self._samples.append(sample_of(before, now, datetime.now(UTC)))
            before, interval = now or before, _EVERY
            self._is_current.set()

    async def _counters(self) -> GuestCounters | None:
        self._refusal = None
        try:
            async with asyncio.timeout(_ANSWER_WITHIN):
                return await self._session.guest.counters() if self._session.is_open else None
        except TimeoutError:
            return None
        except GuestError as error:
            self._refusal = self._session.masks.text(str(error))
            return None

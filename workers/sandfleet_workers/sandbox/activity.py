"""When a sandbox was last used, and what follows from that."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from ..guest import GuestError, GuestLost
from ..vm.driver import VmFault
from .session.session import SandboxSession

_REPORT_EVERY = 30.0
_QUIET = 1.0


class Activity:
    """Calls, commands, connections and network traffic all count. `idle_for` looks at the traffic."""

    def __init__(self, session: SandboxSession, traffic: Callable[[], int]) -> None:
        self._session, self._traffic = session, traffic
        self._bytes, self._last = traffic(), time.monotonic()
        self.calls = 0

    def note_call(self) -> None:
        """Also of one that finds the session shut."""
        self.calls += 1
        self._last = time.monotonic()

    def idle_for(self) -> float:
        if (total := self._traffic()) != self._bytes:
            self._bytes, self._last = total, time.monotonic()
        return min(self._session.idle_for(), time.monotonic() - self._last)

    async def report(self, note_use: Callable[[], Awaitable[None]], keep_unused: float | None) -> None:
        """Until cancelled. Also for a sandbox that has a lifetime, which `extend` may take away."""
        since = -math.inf
        while True:
            if self.idle_for() < time.monotonic() - since:
                since = time.monotonic()
                await note_use()
            await asyncio.sleep(min(_REPORT_EVERY, (keep_unused or math.inf) / 4))

    async def flush_when_quiet(self) -> None:
        """Left to itself, a guest takes half a minute to write out the files that its last calls made."""
        session, flushed = self._session, time.monotonic()
        with suppress(GuestLost, VmFault):
            while True:
                await asyncio.sleep(_QUIET)
                now = time.monotonic()
                if session.is_open and _QUIET <= session.idle_for() < now - flushed:
                    flushed = now
                    with suppress(GuestError):
                        await session.guest.sync()

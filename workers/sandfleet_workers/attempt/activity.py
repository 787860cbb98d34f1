"""When a sandbox was last used."""

import time
from collections.abc import Callable

from ..session import Session


class Activity:
    """Calls, commands, connections and network traffic all count. `idle_for` looks at the traffic."""

    def __init__(self, session: Session, traffic: Callable[[], int]) -> None:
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

"""Ends the requests that a guest stalls while it still answers pings. No I/O here."""

import math
from collections.abc import Iterable

from sandfleet_workers.guest.call import GuestCall
from sandfleet_workers.guest.errors import GuestError

# The others take as long as a command or a whole tree does, and their callers limit them.
QUICK_OPS = {
    "write",
    "unpack",
    "place",
    "stat",
    "read",
    "mount",
    "unmount",
    "volumes",
    "hold",
    "build",
    "settle",
    "kill",
    "disown",
}


class Deadlines:
    """Counts only the time that the host waits for the guest, not for a store or a client."""

    def __init__(self, limit: float) -> None:
        self.allowance = math.inf  # for all calls together
        self._limit = limit

    def tick(self, calls: Iterable[GuestCall], seconds: float) -> None:
        """The guest has had that long to run."""
        waiting = [call for call in calls if call.is_quick and call.waiters]
        self.allowance -= seconds if waiting else 0
        for call in waiting:
            call.stalled += seconds
            if call.stalled >= self._limit:
                call.fail(GuestError(f"the guest stalled a request for {self._limit:g} s"))
            elif self.allowance <= 0:
                call.fail(GuestError("the guest took too long"))

"""Ends the requests that a guest stalls while it still answers pings. No I/O here."""

import math

from sandfleet_workers.guest.call import GuestCall
from sandfleet_workers.guest.errors import GuestError

# The others take as long as a command or a whole tree does, and their callers limit them.
_PROMPT = {"write", "unpack", "place", "stat", "read", "mount", "unmount", "settle", "kill", "disown"}


class Deadlines:
    """Only the time counts in which the host waits for the guest, and not that for a store or a client."""

    def __init__(self, limit: float) -> None:
        self.allowance = math.inf  # for all calls together
        self._limit = limit
        self._calls: dict[int, GuestCall] = {}

    def watch(self, op: object, call: GuestCall) -> None:
        if op in _PROMPT:
            self._calls[call.number] = call

    def forget(self, number: int) -> None:
        self._calls.pop(number, None)

    def tick(self, seconds: float) -> None:
        """The guest has had that long to run."""
        waiting = [call for call in self._calls.values() if call.waiters]
        self.allowance -= seconds if waiting else 0
        for call in waiting:
            call.stalled += seconds
            if call.stalled >= self._limit:
                call.fail(GuestError(f"the guest stalled a request for {self._limit:g} s"))
            elif self.allowance <= 0:
                call.fail(GuestError("the guest took too long"))

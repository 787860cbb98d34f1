"""The time for which a VM was ready to run, and the host gave its CPUs to others."""

import os
import time
from contextlib import suppress
from typing import NamedTuple

_LEAST_SHARE = 1 / 50  # of the time that passes counts as running time, whatever a guest does
_MOST_CARRIED = 2.0  # the kernel reports a wait only at its end, so it may belong to earlier readings
_FRESH_FOR = 0.05


class ThreadTimes(NamedTuple):
    """Of one thread, in seconds."""

    ran: float = 0.0
    waited: float = 0.0


class Starvation:
    """No I/O here. The CPU time that a guest got always counts, so it gains nothing by crowding itself."""

    def __init__(self, cpus: int) -> None:
        self.seconds = 0.0
        self._cpus = cpus
        self._threads: dict[str, ThreadTimes] = {}
        self._carried = 0.0

    def add(self, elapsed: float, threads: dict[str, ThreadTimes]) -> None:
        pairs = [(now, self._threads.get(name, ThreadTimes())) for name, now in threads.items()]
        self._threads = threads
        ran = sum(now.ran - before.ran for now, before in pairs) / self._cpus
        # Threads wait side by side, so their sum could be more than the time that has passed.
        waited = self._carried + max((now.waited - before.waited for now, before in pairs), default=0.0)
        starved = max(min(waited, elapsed - max(ran, elapsed * _LEAST_SHARE)), 0.0)
        self.seconds += starved
        self._carried = min(max(waited - starved, 0.0), _MOST_CARRIED)


class StarvationMeter:
    def __init__(self, pid: int, cpus: int) -> None:
        self._tasks = f"/proc/{pid}/task"
        self._starvation = Starvation(min(cpus, len(os.sched_getaffinity(0))))
        self._read_at = time.monotonic()

    def seconds(self) -> float:
        """In all, so far."""
        if (elapsed := time.monotonic() - self._read_at) >= _FRESH_FOR:
            self._read_at += elapsed
            self._starvation.add(elapsed, self._threads())
        return self._starvation.seconds

    def _threads(self) -> dict[str, ThreadTimes]:
        found = {}
        with suppress(OSError):  # the process has ended
            for name in os.listdir(self._tasks):
                with suppress(OSError), open(f"{self._tasks}/{name}/schedstat", "rb", buffering=0) as file:
                    ran, waited, _ = file.read(100).split()
                    found[name] = ThreadTimes(int(ran) / 1e9, int(waited) / 1e9)
        return found

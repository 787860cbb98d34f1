"""Whether this host has a CPU that nothing wants."""

import os
import time
from pathlib import Path

_SPARE = 0.6  # CPUs


class IdleCpus:
    def __init__(self) -> None:
        self._idle, self._read_at = _idle_seconds(), time.monotonic()

    def has_spare(self) -> bool:
        """On average, since the last call."""
        before, began = self._idle, self._read_at
        self._idle, self._read_at = _idle_seconds(), time.monotonic()
        return self._idle - before >= _SPARE * (self._read_at - began)


def _idle_seconds() -> float:
    """Of the CPUs that this process may use, together."""
    ours = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    lines = (line.split(maxsplit=6) for line in Path("/proc/stat").read_text().splitlines())
    ticks = sum(int(words[4]) + int(words[5]) for words in lines if words[0] in ours)
    return ticks / os.sysconf("SC_CLK_TCK")

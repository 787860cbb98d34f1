"""Kills a process that fills the memory, where the kernel would let it thrash.

A process that fills the memory evicts its own code, reads it back and evicts it again. The kernel takes
that for progress, and may not kill it for many minutes.
"""

import os
import select

from ..loop import Loop
from ..system import kernel

_TRIGGER = b"full 1000000 2000000\0"  # all commands stalled on memory for one second out of two
_MIN_CACHE = 12 << 20


class ThrashGuard:
    def __init__(self, cgroup: int, loop: Loop) -> None:
        self._cgroup = cgroup
        self._limit = int(kernel.read("memory.max", cgroup))
        self._sysrq = os.open("/proc/sysrq-trigger", os.O_WRONLY)
        pressure = os.open("memory.pressure", os.O_RDWR, dir_fd=cgroup)
        os.write(pressure, _TRIGGER)
        loop.watch(pressure, self._check, select.POLLPRI)

    def _check(self) -> None:
        used = int(kernel.read("memory.current", self._cgroup))
        words = kernel.read("memory.stat", self._cgroup)
        cache = kernel.counter(words, b"active_file") + kernel.counter(words, b"inactive_file")
        # With room for a cache, the stall comes from heavy I/O, which is no reason to kill.
        if self._limit - (used - cache) < max(self._limit // 16, _MIN_CACHE):
            os.write(self._sysrq, b"f")  # the kernel's own OOM killer picks the victim, and counts it

"""Priority on the host's CPUs: urgent jobs get cores of their own, and low ones a small share of the rest."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from sandfleet.models.spec.units import PRIORITIES

from ..jail import cgroups

# About the same, in a cgroup and without one. With SCHED_IDLE, busy neighbours would starve it.
_LOW_SHARE, _LOW_NICENESS = 0.1, 10


class CpuClaim(NamedTuple):
    priority: int
    cpus: int


def share_cores(cores: Sequence[int], vms: Mapping[int, CpuClaim]) -> dict[int, frozenset[int]]:
    """The cores of each VM. A core is spare if no other job needs it and one is left for the worker."""
    shared, own = list(cores), {}
    needed = sum(vm.cpus for vm in vms.values() if vm.priority > PRIORITIES["low"])
    for pid, vm in sorted(vms.items(), key=lambda item: -item[1].priority):
        if vm.priority >= PRIORITIES["high"] and len(shared) - vm.cpus >= max(needed - vm.cpus, 1):
            own[pid] = frozenset(shared.pop() for _ in range(vm.cpus))
            needed -= vm.cpus
    return {pid: own.get(pid, frozenset(shared)) for pid in vms}


def _threads(pid: int) -> list[int]:
    try:
        return [int(thread) for thread in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


class CoreAllocator:
    def __init__(self) -> None:
        self._cores = sorted(os.sched_getaffinity(0))
        self._vms: dict[int, CpuClaim] = {}
        self._applied: dict[int, frozenset[int]] = {}

    @contextmanager
    def running(self, pid: int, vm: CpuClaim) -> Iterator[None]:
        if vm.priority <= PRIORITIES["low"]:
            cgroups.scale_weight(pid, _LOW_SHARE)
            nice = os.getpriority(os.PRIO_PROCESS, 0) + _LOW_NICENESS
            for thread in _threads(pid):
                with suppress(ProcessLookupError):
                    os.setpriority(os.PRIO_PROCESS, thread, nice)
        self._vms[pid] = vm
        self._apply()
        try:
            yield
        finally:
            del self._vms[pid]
            self._apply()

    def _apply(self) -> None:
        wanted = share_cores(self._cores, self._vms)
        for pid, cores in wanted.items():
            if cores != self._applied.get(pid, frozenset(self._cores)):
                for thread in _threads(pid):
                    with suppress(OSError):  # it has ended, or the host's CPU set has shrunk
                        os.sched_setaffinity(thread, cores)
        self._applied = wanted

"""How much of their memory sandboxes can leave to others, and what to do when they grow. No I/O here.

Sizes are MiB. A job counts with all that it has reserved, and a sandbox with what it uses. Placement may fill
the capacity but for two margins. Sandboxes grow into the first one freely. In the second one, those that go
on growing are stopped, and sandboxes are frozen until both margins are free again.
"""

from collections.abc import Mapping
from typing import NamedTuple

_MARGIN_FOR_A_CPU = 256  # twice what a guest can fill between two readings and the pause that follows
_FREEZE_WITHIN = 10.0  # after that, nobody counts on it, and others go in its place
_STEP = 8  # so that small changes need no report


class SandboxUse(NamedTuple):
    reserved: int
    used: int
    idle_for: float = 0.0
    leaving_for: float | None = None  # seconds since it was asked to freeze

    @property
    def unused(self) -> int:
        return max(self.reserved - self.used, 0)


class MemoryVerdict(NamedTuple):
    unused: dict[str, int]  # what each sandbox leaves to others
    freeze: list[str]
    stop: set[str]


class Overcommit:
    def __init__(self, capacity: int, host_cpus: int) -> None:
        self._capacity = capacity
        self.margin = _MARGIN_FOR_A_CPU * host_cpus
        self._limits: dict[str, int] = {}  # under pressure, up to where each may grow

    def judge(self, reserved: int, sandboxes: Mapping[str, SandboxUse]) -> MemoryVerdict:
        """`reserved` is by all VMs of jobs and sandboxes together."""
        unused = sum(each.unused for each in sandboxes.values())
        share = max(unused - 2 * self.margin, 0) / max(unused, 1)
        offered = {name: int(each.unused * share) // _STEP * _STEP for name, each in sandboxes.items()}
        free = self._capacity - (reserved - unused)
        if reserved <= self._capacity or free >= self.margin:
            self._limits = {}
            return MemoryVerdict(offered, [], set())
        room = free - self.margin // 2
        known, growth = self._limits, room // (2 * max(len(sandboxes), 1))
        self._limits = {name: known.get(name, each.used + max(growth, 0)) for name, each in sandboxes.items()}
        growing = {name for name, each in sandboxes.items() if room <= 0 or each.used > self._limits[name]}
        return MemoryVerdict(offered, self._to_freeze(reserved, free, sandboxes), growing)

    def _to_freeze(self, reserved: int, free: int, sandboxes: Mapping[str, SandboxUse]) -> list[str]:
        """The longest idle first, and of busy ones the largest."""

        def order(name: str) -> tuple[bool, float, int]:
            return sandboxes[name].leaving_for is None, -sandboxes[name].idle_for, -sandboxes[name].used

        chosen = []
        for name in sorted(sandboxes, key=order):
            if reserved <= self._capacity or free >= 2 * self.margin:
                break
            if ((each := sandboxes[name]).leaving_for or 0) < _FREEZE_WITHIN:
                reserved, free = reserved - each.reserved, free + each.reserved - each.unused
                chosen.append(name)
        return [name for name in chosen if sandboxes[name].leaving_for is None]

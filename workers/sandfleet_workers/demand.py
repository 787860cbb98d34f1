"""How many VMs of each kind the warm pool should hold. No I/O here."""

from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Kind = TypeVar("Kind", bound=Hashable)

# Starts this close together come faster than the pool can refill.
_BURST = 2.0


@dataclass
class _History:
    memory: int
    starts: deque[float]
    wanted_at: dict[int, float] = field(default_factory=dict)  # when a pool of each size was last called for


class Demand(Generic[Kind]):
    """A kind gets one VM more than its largest burst in the last `idle` seconds, up to `most`."""

    def __init__(self, most: int, idle: float) -> None:
        self._most, self._idle = most, idle
        self._kinds: dict[Kind, _History] = {}
        self._kept: dict[Kind, int] = {}

    def note_start(self, kind: Kind, memory: int, now: float) -> None:
        history = self._kinds.setdefault(kind, _History(memory, deque(maxlen=self._most)))
        history.starts.append(now)
        burst = sum(now - start <= _BURST for start in history.starts)
        for size in range(1, min(burst + 1, self._most) + 1):
            history.wanted_at[size] = now

    def keep(self, wishes: Mapping[Kind, tuple[int, int]]) -> None:
        """From now on, hold just these whatever the demand: for each kind, its memory and how many."""
        self._kept = {kind: min(count, self._most) for kind, (_, count) in wishes.items()}
        for kind, (memory, _) in wishes.items():
            self._kinds.setdefault(kind, _History(memory, deque(maxlen=self._most)))

    def forget(self, fits: Callable[[Kind], bool]) -> None:
        self._kinds = {kind: history for kind, history in self._kinds.items() if not fits(kind)}

    def targets(self, budget: int, now: float) -> Mapping[Kind, int]:
        """Share `budget` MiB: every kind's first VM before any second, and recently used kinds first."""
        wishes = []
        for kind, history in list(self._kinds.items()):
            fresh = {size: at for size, at in history.wanted_at.items() if now - at < self._idle}
            for size in range(1, self._kept.get(kind, 0) + 1):
                fresh.setdefault(size, now - self._idle)
            if not fresh:
                del self._kinds[kind]
            wishes += [(size, -at, history.memory, kind) for size, at in fresh.items()]
        targets: dict[Kind, int] = {}
        for _, _, memory, kind in sorted(wishes, key=lambda wish: wish[:2]):
            if memory <= budget:
                budget -= memory
                targets[kind] = targets.get(kind, 0) + 1
        return targets

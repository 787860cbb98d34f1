"""How many VMs of each kind the warm pool should hold, and what it may spend on them. No I/O here."""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

Kind = TypeVar("Kind", bound=Hashable)

# Starts this close together come faster than the pool can refill.
_BURST = 2.0
_CPU_SHARE = 0.1


@dataclass
class _History:
    memory: int
    starts: deque[float]
    wanted_at: dict[int, float] = field(default_factory=dict)  # when a pool of each size was last called for


class WantedVm(NamedTuple, Generic[Kind]):
    """A tenant's demand for the VM that brings the pool of a kind to `size`."""

    size: int
    age: float
    memory: int
    tenant: str
    kind: Kind


class Demand(Generic[Kind]):
    """A tenant wants one VM more than its largest burst in the last `idle` seconds, up to `most`."""

    def __init__(self, most: int, idle: float) -> None:
        self._most, self._idle = most, idle
        self._kinds: dict[tuple[str, Kind], _History] = {}
        self._kept: dict[tuple[str, Kind], int] = {}

    def note_start(self, tenant: str, kind: Kind, memory: int, now: float) -> None:
        history = self._history(tenant, kind, memory)
        history.starts.append(now)
        burst = sum(now - start <= _BURST for start in history.starts)
        for size in range(1, min(burst + 1, self._most) + 1):
            history.wanted_at[size] = now

    def keep(self, counts: Mapping[tuple[str, Kind], tuple[int, int]]) -> None:
        """From now on, hold just these whatever the demand: by tenant and kind, its memory and how many."""
        self._kept = {whose: min(count, self._most) for whose, (_, count) in counts.items()}
        for whose, (memory, _) in counts.items():
            self._history(*whose, memory)

    def forget(self, fits: Callable[[str, Kind], bool]) -> None:
        self._kinds = {whose: history for whose, history in self._kinds.items() if not fits(*whose)}

    def limit(self, tenant: str, fits: Callable[[Kind], bool], most: int) -> None:
        """Of a tenant's kinds that fit, forget all but the kept ones and the `most` that it started last."""
        started = {
            whose: history.starts[-1]
            for whose, history in self._kinds.items()
            if whose[0] == tenant and history.starts and whose not in self._kept and fits(whose[1])
        }
        for whose in sorted(started, key=started.__getitem__)[:-most]:
            del self._kinds[whose]

    def grant(self, budget: int, now: float) -> list[WantedVm[Kind]]:
        """Share `budget` MiB: the next VM is for the tenant that has least with it.

        Of one tenant, every kind's first VM comes before any second, and recently used kinds come first.
        Tenants that want the same kind get the same VMs.
        """
        queues: dict[str, deque[WantedVm[Kind]]] = defaultdict(deque)
        for vm in sorted(self._wanted(now), key=lambda vm: vm[:2]):
            queues[vm.tenant].append(vm)
        turns = [(queue[0].memory, *queue[0][:2], tenant) for tenant, queue in queues.items()]
        heapq.heapify(turns)
        granted, sizes = [], dict[Kind, int]()
        while turns:
            share, _, _, tenant = heapq.heappop(turns)
            vm = (queue := queues[tenant]).popleft()
            if vm.size <= sizes.get(vm.kind, 0):
                granted.append(vm)
            elif vm.memory <= budget:
                budget, sizes[vm.kind] = budget - vm.memory, vm.size
                granted.append(vm)
            else:
                share -= vm.memory
            if queue:
                heapq.heappush(turns, (share + queue[0].memory, *queue[0][:2], tenant))
        return granted

    def targets(self, budget: int, now: float) -> dict[Kind, int]:
        return {vm.kind: vm.size for vm in sorted(self.grant(budget, now), key=lambda vm: vm.size)}

    def _history(self, tenant: str, kind: Kind, memory: int) -> _History:
        return self._kinds.setdefault((tenant, kind), _History(memory, deque(maxlen=self._most)))

    def _wanted(self, now: float) -> Iterator[WantedVm[Kind]]:
        for whose, history in list(self._kinds.items()):
            ages = {size: now - at for size, at in history.wanted_at.items() if now - at < self._idle}
            for size in range(1, self._kept.get(whose, 0) + 1):
                ages.setdefault(size, self._idle)
            if not ages:
                del self._kinds[whose]
            yield from (WantedVm(size, age, history.memory, *whose) for size, age in ages.items())


class CpuBudget:
    """CPU seconds for each tenant outside its jobs: a tenth of a CPU, saved up to `most`."""

    def __init__(self, most: float) -> None:
        self._most = most
        self._balances: dict[str, tuple[float, float]] = {}  # and when

    def left(self, tenant: str, now: float) -> float:
        balance, then = self._balances.get(tenant, (self._most, now))
        return min(balance + (now - then) * _CPU_SHARE, self._most)

    def add(self, tenant: str, seconds: float, now: float) -> None:
        """What was spent is negative."""
        self._balances[tenant] = self.left(tenant, now) + seconds, now

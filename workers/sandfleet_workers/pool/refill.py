"""Makes the warm pool's VMs in the background. No tenant's take the host's CPUs, or hold up another's."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sandfleet_store.runtime.aio import uncancellable, wait_cancelled

from ..host.capacity import host_cpus
from .demand import CpuBudget

Kind = TypeVar("Kind", bound=Hashable)

# CPU seconds, for a tenant that has a limit.
_SAVED_UP = 60.0
_FOR_EACH_JOB = 1.0
_LONGEST = 900.0


@dataclass(frozen=True)
class Refill(Generic[Kind]):
    tenant: str  # empty for the operator's
    kind: Kind
    makes_base: bool
    cpus: int  # that it can keep busy
    primes_base: bool = False  # it makes a base again, and no VM


class Refills(Generic[Kind]):
    """Bases and clones count apart: a base can take minutes, and its clones should follow at once."""

    def __init__(self, deadline_scale: float, on_end: Callable[[], None]) -> None:
        self._scale, self._on_end = deadline_scale, on_end
        self._tasks: dict[asyncio.Task[None], Refill[Kind]] = {}
        self._allowances = {makes_base: CpuBudget(_SAVED_UP * deadline_scale) for makes_base in (False, True)}
        self._limited: set[str] = set()
        self._starting = Counter[str]()  # VMs for jobs, by tenant
        self._closed = False

    def __iter__(self) -> Iterator[Refill[Kind]]:
        return iter(self._tasks.values())

    def limit(self, tenant: str, limited: bool) -> None:
        (self._limited.add if limited else self._limited.discard)(tenant)

    def note_job(self, tenant: str) -> None:
        """Each pays for the clone that replaces its VM."""
        self._allowances[False].add(tenant, _FOR_EACH_JOB * self._scale, time.monotonic())

    @contextmanager
    def starting(self, tenant: str) -> Iterator[None]:
        """While a job starts a VM itself, its tenant's refills give way."""
        self._starting[tenant] += 1
        try:
            yield
        finally:
            self._starting[tenant] -= 1

    def may_start(self, refill: Refill[Kind]) -> bool:
        """A tenant gets half of the CPUs, and all get one more: so there is always room for another's."""
        tenant, half = refill.tenant, max(host_cpus() // 2, 1)
        alike = [
            each
            for each in self
            if (each.makes_base, each.primes_base) == (refill.makes_base, refill.primes_base)
        ]
        starting = self._starting[tenant] if tenant else self._starting.total()
        most = 1 if refill.makes_base else half - starting
        if self._closed or len(alike) > half or sum(each.tenant == tenant for each in alike) >= most:
            return False
        allowance = self._allowances[refill.makes_base]
        return tenant not in self._limited or allowance.left(tenant, time.monotonic()) > 0

    def start(self, refill: Refill[Kind], work: Coroutine[Any, Any, None]) -> None:
        began = time.monotonic()

        def ended(task: "asyncio.Task[None]") -> None:
            del self._tasks[task]
            now = time.monotonic()
            self._allowances[refill.makes_base].add(refill.tenant, (began - now) * refill.cpus, now)
            self._on_end()

        self._tasks[task := asyncio.create_task(work)] = refill
        task.add_done_callback(ended)

    def deadline(self, refill: Refill[Kind]) -> float | None:
        """The seconds after which it is given up."""
        return _LONGEST * self._scale / refill.cpus if refill.tenant in self._limited else None

    def cancel(self, fits: Callable[[Refill[Kind]], bool]) -> None:
        for task, refill in self._tasks.items():
            if fits(refill) and not task.cancelling():
                task.cancel()

    async def close(self) -> None:
        self._closed = True
        self.cancel(lambda _: True)
        await uncancellable(wait_cancelled(self._tasks))

"""The warm pool: clones that have run no user code, primed and paused, ready to be taken once."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Container, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from itertools import chain
from typing import Literal

import structlog

from sandfleet.models.spec.units import MIB
from sandfleet_store.ledger.scheduling.view import ResourceVector, machine_kind
from sandfleet_store.runtime.retries import RetryBackoff, repeat_forever
from sandfleet_store.runtime.settings import Settings
from sandfleet_templates.models import Image

from ..guest import GuestLost
from ..vm.driver import VmFault
from ..vm.factory import MachineFactory, destroyed_on_failure
from ..vm.machine import Machine
from ..vm.warm_shapes import BaseKey
from .base_primer import BasePrimer
from .demand import Demand
from .primer import Primer
from .refill import Refill, Refills
from .vm_kind import VmKind

log = structlog.get_logger()

StartMethod = Literal["pool", "restore", "boot"]
# A refill waits this long, which lets a short job have the CPUs to itself.
_AFTER_A_START = 0.1
_CHECK_EVERY = 1.0
_BROKEN_FOR = 600.0
_DISKS_PER_SHAPE = 4  # the sizes that a tenant has pooled VMs of, besides those that it keeps warm
_LARGE_BASE = 1024  # MiB: its file is sparse, and has only the memory that the guest has used


def _name(key: BaseKey) -> str:
    return machine_kind(key.template, key.shape.cpus, key.shape.memory, key.shape.disk, key.tenant)


class WarmPool:
    def __init__(self, machines: MachineFactory, settings: Settings, memory: int) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.jobs = ResourceVector()  # what the VMs of jobs may take
        self._machines, self._snapshots, self._idle = machines, settings.snapshots, settings.pool_idle
        self._shapes, self._space = machines.bases.shapes, machines.space
        self._memory, self._priming = memory, settings.priming
        self._unused_memory = self._ending_memory = 0
        self._budget = memory // 2 if settings.pool_memory is None else settings.pool_memory
        self._demand = Demand[VmKind](settings.pool_size if settings.snapshots else 0, settings.pool_idle)
        self._refills = Refills[VmKind](settings.deadline_scale, self._refill)
        self._ready: dict[VmKind, list[Machine]] = defaultdict(list)
        self._primer = Primer(settings.deadline_scale)
        self._bases = BasePrimer(machines, self._refills, self._has_room_for_base)
        self._kept: dict[VmKind, int] = {}
        self._broken: dict[VmKind, float] = {}  # until when none is kept warm
        self._backoff = RetryBackoff("filling the warm pool", longest_pause=30)
        self._reported: dict[str, int] = {}
        self._changed = asyncio.Event()

    def warm(self) -> dict[str, int]:
        return {
            _name(BaseKey.of(*kind).with_disk(kind.shape.disk)): len(ready)
            for kind, ready in self._ready.items()
            if ready
        }

    @property
    def priming(self) -> int:
        """How many VMs and bases are still to be primed."""
        return len(self._primer) + len(self._bases.wanted)

    def bases(self) -> list[str]:
        return list(dict.fromkeys(_name(key.warm_shape()) for key in self._machines.bases.ready()))

    def keep(self, counts: Mapping[VmKind, int], limits: Mapping[str, int | None] | None = None) -> None:
        """From now on, hold so many of just these whatever the demand. `limits` are tenants' on shapes."""
        self._broken = {kind: until for kind, until in self._broken.items() if time.monotonic() < until}
        self._kept = {kind: count for kind, count in counts.items() if kind not in self._broken}
        self._demand.keep(
            {(kind.image.tenant, kind): (kind.shape.memory, count) for kind, count in self._kept.items()}
        )
        keys = defaultdict(set)
        for kind in self._kept:
            keys[kind.image.tenant].add(BaseKey.of(*kind))
        self._shapes.keep(dict(keys), limits or {})
        for tenant, most in (limits or {}).items():
            self._refills.limit(tenant, most is not None)

    def images(self) -> set[Image]:
        """Those that it holds VMs of, or is about to."""
        filling = (refill.kind for refill in self._refills)
        return {
            kind.image
            for kind in (*self._ready, *self._kept, *self._targets(), *self._bases.wanted, *filling)
        }

    def kept_machines(self) -> list[Machine]:
        """A ready VM of each kind that is kept whatever the demand."""
        return [machine for kind in self._kept for machine in self._ready.get(kind, [])[:1]]

    def forget(self, identities: Container[str]) -> None:
        """Warm these versions of templates, or stock images by digest, no more. Their files may go."""

        def is_gone(_: str, kind: VmKind) -> bool:
            return (kind.image.identity or kind.image.digest) in identities

        self._demand.forget(is_gone)
        self._bases.forget(is_gone)

    async def take(self, kind: VmKind, tenant: str, most_shapes: int | None) -> tuple[Machine, StartMethod]:
        """A running VM for one job, which must `destroy` it through this pool."""
        kind = kind._replace(image=kind.image.for_tenant(tenant))
        warm = self._snapshots and self._shapes.admit(tenant, BaseKey.of(*kind), most_shapes, self._idle)
        self._refills.limit(tenant, most_shapes is not None)
        if warm and kind not in self._broken:
            self._demand.note_start(tenant, kind, kind.shape.memory, time.monotonic())
            self._demand.limit(tenant, kind.is_alike, _DISKS_PER_SHAPE)
            self._refills.note_job(tenant)
            if self._priming:  # before its base is made: a first job may be the only one
                self._bases.note_use(tenant, kind)
        with self._counted(kind):
            if warm and (machine := await self._pooled(kind)):
                return machine, "pool"
            with self._refills.starting(tenant):
                await self._shrink()
                if warm or (self._snapshots and self._machines.has_base(*kind)):
                    return await self._machines.restore(*kind), "restore"
                return await self._machines.boot(*kind), "boot"

    async def boot(self, kind: VmKind) -> Machine:
        async with self.making_room(kind):
            return await self._machines.boot(*kind)

    @asynccontextmanager
    async def making_room(self, kind: VmKind) -> AsyncIterator[None]:
        """Around the start of a VM that the pool cannot supply. That too is destroyed through this pool."""
        with self._counted(kind), self._refills.starting(""):
            await self._shrink()
            yield

    @contextmanager
    def _counted(self, kind: VmKind) -> Iterator[None]:
        self.jobs = self.jobs.plus(kind.resources)
        self._primer.give_way()
        try:
            yield
        except BaseException:
            self.jobs = self.jobs.minus(kind.resources)
            raise
        finally:
            self._changed.set()

    async def destroy(self, machine: Machine, kind: VmKind) -> None:
        self._ending_memory += kind.shape.memory
        try:
            await machine.destroy()
        finally:
            self._ending_memory -= kind.shape.memory
            self.jobs = self.jobs.minus(kind.resources)
            self._changed.set()

    async def _pooled(self, kind: VmKind) -> Machine | None:
        while self._ready.get(kind):
            machine = self._ready[kind].pop(0)
            try:
                async with destroyed_on_failure(machine):
                    await self._primer.remove(machine)
                    await machine.resume()
                return machine
            except (VmFault, GuestLost) as error:
                log.warning("a pooled VM had died", cause=str(error))
        return None

    @property
    def reserved_memory(self) -> int:
        """By the VMs of jobs and sandboxes, without those that are being destroyed."""
        return self.jobs.memory - self._ending_memory

    def set_unused_memory(self, mebibytes: int) -> None:
        """Of what `jobs` may take, so much is free for others at present."""
        self._unused_memory = mebibytes
        self._changed.set()

    @property
    def _free_memory(self) -> int:
        return self._memory - self.jobs.memory + self._unused_memory

    @property
    def _memory_left(self) -> int:
        """No pooled VM may keep its base on a disk that is almost full."""
        return 0 if self._space.is_almost_full() else min(self._budget, self._free_memory)

    def _targets(self) -> dict[VmKind, int]:
        return self._demand.targets(self._memory_left, time.monotonic())

    async def _shrink(self) -> None:
        self._demand.forget(lambda tenant, kind: not self._shapes.holds(tenant, BaseKey.of(*kind)))
        targets, spare = self._targets(), []
        self._bases.trim()
        self._refills.cancel(
            lambda refill: refill.kind not in (self._bases.wanted if refill.primes_base else targets)
        )
        for kind, ready in list(self._ready.items()):
            kept = [machine for machine in ready if machine.alive][: targets.get(kind, 0)]
            spare += [machine for machine in ready if machine not in kept]
            ready[:] = kept
            if not kept:
                del self._ready[kind]
        await asyncio.gather(*map(self._discard, spare))

    async def _discard(self, machine: Machine) -> None:
        try:
            await machine.destroy()
        finally:
            await self._primer.remove(machine)

    async def run(self) -> None:
        """Follow the demand until cancelled, then empty the pool."""
        try:
            await repeat_forever("adjusting the warm pool", self._adjust, longest_pause=30)
        finally:
            try:
                await self._refills.close()
            finally:
                ready, self._ready = self._ready, defaultdict(list)
                await asyncio.gather(*map(self._discard, chain(*ready.values())))
                await self._shapes.save()

    async def _adjust(self) -> None:
        await self._shrink()
        self._refill()
        await self._shapes.save()
        await self._machines.bases.trim()
        with suppress(TimeoutError):
            async with asyncio.timeout(_CHECK_EVERY):
                await self._changed.wait()
        await asyncio.sleep(_AFTER_A_START)
        self._changed.clear()

    def _refill(self) -> None:
        """Start on the most wanted VMs that are missing."""
        if (warm := self.warm()) != self._reported:  # before a refill hides that a VM was taken
            self._reported = warm
            self.on_change()
        coming = Counter(refill.kind for refill in self._refills if not refill.primes_base)
        for size, _, _, tenant, kind in self._demand.grant(self._memory_left, time.monotonic()):
            if size <= len(self._ready.get(kind, ())) + coming[kind]:
                continue
            makes_base = not self._machines.has_base(*kind)
            if makes_base and (coming[kind] or not self._may_make_base(tenant, kind)):
                continue
            refill = Refill(tenant, kind, makes_base, kind.shape.cpus if kind.image.starts_up else 1)
            if self._refills.may_start(refill):
                self._refills.start(refill, self._add(refill))
                coming[kind] += 1
        for kind in self._kept if self._priming else ():
            self._bases.note_use(kind.image.tenant, kind)
        self._bases.start()

    def _has_room_for_base(self, kind: VmKind) -> bool:
        return self._has_disk_for_base(kind) and kind.shape.memory <= self._free_memory

    def _has_disk_for_base(self, kind: VmKind) -> bool:
        return self._space.spare() > min(kind.shape.memory, _LARGE_BASE) * MIB

    def _may_make_base(self, tenant: str, kind: VmKind) -> bool:
        """Only for one that is kept warm. Any other is made by a job, in its own slot."""
        is_kept = kind in self._kept and tenant == kind.image.tenant
        return is_kept and self._has_disk_for_base(kind)

    async def _add(self, refill: Refill[VmKind]) -> None:
        kind = refill.kind
        try:
            async with asyncio.timeout(self._refills.deadline(refill)):
                machine = await self._machines.restore(*kind, may_prime=self._priming)
                async with destroyed_on_failure(machine):
                    await machine.prime()
                    await machine.pause()
                self._ready[kind].append(machine)
                if self._priming:
                    self._primer.add(machine)
            self._backoff.reset()
        except Exception as error:  # whatever it was, the pool must fill again once it is over
            if not kind.image.starts_up:
                return await self._backoff.wait(error)
            cause = str(error) or "it takes too long to start"
            log.warning("cannot warm a template", template=kind.image.ref, cause=cause)
            self._broken[kind] = time.monotonic() + _BROKEN_FOR
            self._demand.forget(lambda _, each: each == kind)

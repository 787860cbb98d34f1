"""A worker: one process that owns the VMs of one host."""

import asyncio
import re
import secrets
import socket
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import structlog
from starlette.applications import Starlette

from sandfleet.errors import HostError
from sandfleet_store.backends import Backends, open_backends
from sandfleet_store.chunks.names import FLEET
from sandfleet_store.ledger.leases.workers import WorkerRegistration
from sandfleet_store.runtime import celery_tasks
from sandfleet_store.runtime.aio import background, in_thread, racing
from sandfleet_store.runtime.http_server import advertised, listen
from sandfleet_store.runtime.settings import Settings
from sandfleet_templates import stock
from sandfleet_templates.cache import remove_replaced
from sandfleet_templates.kit import cached_kit
from sandfleet_templates.models import Kit

from .attempt.audit import send_unsent_events
from .consumer import QueueConsumer
from .fleet_builds.kit import obtain_kit
from .fleet_builds.local import buildables
from .fleet_builds.publisher import BuildPublisher
from .host.accel import choose_accel
from .host.cache_cleaner import CacheCleaner
from .host.cache_reporter import CacheReporter
from .host.capacity import capacity
from .host.health import health_app
from .host.heap import trim_heap
from .host.home import WorkerHome, locked_home
from .host.lease import Lease
from .host.lease_gate import LeaseGate
from .listener import serving_worker
from .parts.cache import PartCache
from .parts.pins import Pins
from .parts.store import open_part_store
from .pool.warm_pool import WarmPool
from .pool.warmer import PoolWarmer
from .running import RunningAttempts
from .sandbox.endpoint import sandbox_app
from .sandbox.memory_guard import MemoryGuard
from .snapshots.snapshotter import Snapshotter
from .vm.disk_space import DiskSpace, OldestFirst
from .vm.driver import Driver
from .vm.drivers import driver_for
from .vm.factory import MachineFactory, end_leftover_vms
from .volumes import metrics as volume_metrics
from .webhooks import WebhookSender
from .wiring import AttemptFactory

log = structlog.get_logger()


async def work(settings: Settings, leave: asyncio.Event) -> None:
    """Run jobs until `leave` is set and the last has ended. Cancel it to give them up to other workers."""
    name = settings.name or re.sub(r"[^\w.-]", "-", socket.gethostname(), flags=re.ASCII)[:63]
    structlog.contextvars.bind_contextvars(worker=name)
    async with AsyncExitStack() as stack, racing(_open(settings, name, stack), leave.wait()) as (opening, _):
        if opening.done():
            await opening.result().run(leave)


async def _open(settings: Settings, name: str, stack: AsyncExitStack) -> "Worker":
    for required in ("redis_url", "store_url", "fleet_key"):
        settings.need(required)
    for template in settings.prewarm:
        stock.resolve(template)
    home = stack.enter_context(locked_home(settings.home))
    # This host's faults are told without waiting for the fleet, if there is a kit to find them with.
    own_kit = await in_thread(cached_kit, settings.cache)
    driver = await _driver(settings, own_kit) if own_kit else None
    await end_leftover_vms(home.machines, settings.deadline_scale)
    cache = PartCache(home.machines / "parts", DiskSpace(home.machines))
    await cache.sweep()
    await in_thread(remove_replaced, settings.cache)
    stack.push_async_callback(cache.settle)
    cache.space.add(OldestFirst(home.packages).shrink)
    backends = await stack.enter_async_context(open_backends(settings))
    parts, known = open_part_store(cache, backends), await in_thread(buildables, settings)
    builds = BuildPublisher(
        f"worker {name}", known, backends.ledger.shared_builds, parts, backends.store, settings
    )
    await stack.enter_async_context(builds.running())
    kit = await obtain_kit(builds, stack.enter_context(Pins(cache, FLEET)))
    driver = driver or await _driver(settings, kit)
    parts.lazy = driver.has_lazy_drives
    machines = MachineFactory(
        driver, kit, home.machines, deadline_scale=settings.deadline_scale, space=cache.space
    )
    await machines.sweep()
    stack.push_async_callback(machines.close)
    snapshotter = Snapshotter(machines, cache)
    listener = stack.enter_context(listen(settings.worker_listen))
    registration = WorkerRegistration(
        name=name,
        home=home.id,
        process=secrets.token_hex(8),
        capacity=capacity(settings),
        vmm=driver.vmm,
        vmm_version=driver.version,
        accel=driver.accel,
        lease_time=settings.lease,
        quarantine_after=settings.quarantine_after,
        quarantine_time=settings.quarantine_time,
        address=advertised(settings, listener),
        compat=machines.compat,
        platform=machines.platform,
        network=not machines.no_network,
        jail=machines.jail.layers,
        max_cpus=driver.max_cpus,
        templates=stock.STOCK,
    )
    worker = Worker(registration, backends, home, machines, snapshotter, builds, listener)
    stack.push_async_callback(worker.attempts.gateways.aclose)
    await stack.enter_async_context(worker.attempts.rescuer.running())
    await worker.lease.acquire()
    stack.push_async_callback(worker.lease.resign)
    return worker


async def _driver(settings: Settings, kit: Kit) -> Driver:
    driver = await driver_for(settings, await choose_accel(settings, kit))
    if shortfall := driver.jail.shortfall:
        if settings.require_jail:
            raise HostError(f"{shortfall}. For trusted jobs only, `--without-jail` runs them all the same")
        log.warning("VMMs are not fully jailed", cause=shortfall)
    if driver.accel == "tcg":
        log.warning("guests run under emulation, which is not a security boundary")
    return driver


class Worker:
    def __init__(
        self,
        registration: WorkerRegistration,
        backends: Backends,
        home: WorkerHome,
        machines: MachineFactory,
        snapshotter: Snapshotter,
        builds: BuildPublisher,
        listener: socket.socket,
    ) -> None:
        settings, ledger, keys = backends.settings, backends.ledger, backends.keys
        self._registration = registration
        self._pool = pool = WarmPool(machines, settings, registration.capacity.memory)
        self._gate = gate = LeaseGate()
        self.attempts = AttemptFactory(backends, home, snapshotter, builds, pool, gate)
        parts, images, sandboxes = self.attempts.parts, self.attempts.images, self.attempts.sandboxes
        self._running = RunningAttempts(ledger.attempts, settings.replicas, self.attempts.run)
        self._webhooks, self._consumer = WebhookSender(backends), QueueConsumer(backends, registration.name)
        memory = MemoryGuard(sandboxes, pool, registration.capacity.memory)
        reports = self._consumer.consuming, lambda: memory.unused
        self.lease = lease = Lease(registration, ledger, pool, gate, self._running, *reports)
        self._consumer.on_consuming = pool.on_change = memory.on_change = lease.renew_now
        apps = self._health_app(), sandbox_app(lambda sandbox, token: sandboxes.get((sandbox, token)))
        self._serving = partial(serving_worker, listener, registration.name, keys, settings, *apps)
        self._duties: list[Callable[[], Coroutine[Any, Any, object]]] = [
            *(lease.keep, lease.guard, lease.nudges.listen, pool.run, trim_heap),
            PoolWarmer(pool, images, ledger, settings.prewarm).run,
            CacheCleaner(parts, machines.bases, images, pool, ledger, settings.retention_every).run,
            CacheReporter(parts, ledger.workers, registration.name, lambda: lease.id).run,
            partial(self.attempts.bases.run, pool.kept_machines),
            partial(send_unsent_events, ledger.audit, home.audit),
            *([memory.run] if settings.overcommit else []),
        ]

    async def run(self, leave: asyncio.Event) -> None:
        registration = self._registration
        handlers = {celery_tasks.ATTEMPT: self._deliver, celery_tasks.WEBHOOK: self._webhooks.deliver}
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._serving())
            await stack.enter_async_context(background(*(duty() for duty in self._duties)))
            stack.push_async_callback(self._running.abandon)
            stack.push_async_callback(self._webhooks.close)
            stack.callback(setattr, self.lease, "leaving", True)
            log.info("worker started", accel=registration.accel, **registration.capacity._asdict())
            _, consuming = await stack.enter_async_context(racing(leave.wait(), self._consumer.run(handlers)))
            log.info("draining before exit", attempts=len(self._running))
            self.lease.leaving = True
            self.lease.renew_now()
            await self._running.finish()
            await self.attempts.rescuer.finish()
            if consuming.done():
                consuming.result()

    def _deliver(self, *attempts: tuple[str, int]) -> None:
        if not self.lease.leaving:  # otherwise the next renewal hands the jobs back
            for job, attempt in attempts:
                self._running.deliver(job, attempt, self.lease.id)

    def _unhealthy(self) -> str | None:
        if not self._gate.is_open:
            return "cannot renew its lease"
        return None if self._consumer.consuming() else "not consuming its queue"

    def _unready(self) -> str | None:
        return self._unhealthy() or ("draining" if self.lease.draining else None)

    def _health_app(self) -> Starlette:
        rescuer = self.attempts.rescuer
        gauges = {
            "healthy": ("1 while it holds its lease and consumes its queue", lambda: not self._unhealthy()),
            "attempts": ("Attempts under way", lambda: len(self._running)),
            "unstored_disks": ("Sandboxes' disks that it has yet to store", lambda: len(rescuer)),
            "pooled_vms": ("VMs in its warm pool", lambda: sum(self._pool.warm().values())),
            "unprimed_vms": (
                "Pooled VMs and base snapshots that it has yet to prime",
                lambda: self._pool.priming,
            ),
        }
        return health_app(
            self._unhealthy,
            self._unready,
            gauges,
            self.attempts.parts.cache.metrics.registry,
            volume_metrics.REGISTRY,
        )

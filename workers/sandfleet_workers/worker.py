"""A worker: one process that owns the VMs of one host."""

import asyncio
import re
import secrets
import socket
from contextlib import AsyncExitStack
from functools import partial

import structlog
from starlette.applications import Starlette

from sandfleet.errors import HostError
from sandfleet_store.backends import open_backends
from sandfleet_store.ledger.leases.workers import WorkerRegistration
from sandfleet_store.runtime import celery_tasks
from sandfleet_store.runtime.aio import background, stop
from sandfleet_store.runtime.http_server import advertised, listen
from sandfleet_store.runtime.settings import Settings
from sandfleet_templates import stock
from sandfleet_templates.kit import ensure_kit

from .attempt.audit import send_unsent_events
from .attempt.workshop import Workshop, open_workshop
from .consumer import QueueConsumer
from .host.accel import choose_accel
from .host.cache_cleaner import CacheCleaner
from .host.capacity import capacity
from .host.health import health_app
from .host.heap import trim_heap
from .host.home import locked_home
from .host.lease import Lease
from .listener import serving_worker
from .pool.stock_images import in_own_thread
from .pool.warm_pool import WarmPool
from .pool.warmer import PoolWarmer
from .running import RunningAttempts
from .sandbox.endpoint import sandbox_app
from .snapshots.snapshotter import Snapshotter
from .vm.disk_space import OldestFirst
from .vm.drivers import driver_for
from .vm.factory import MachineFactory
from .webhooks import WebhookSender

log = structlog.get_logger()


async def work(settings: Settings, leave: asyncio.Event) -> None:
    """Run jobs until `leave` is set and the last has ended. Cancel it to give them up to other workers."""
    name = settings.name or re.sub(r"[^\w.-]", "-", socket.gethostname(), flags=re.ASCII)[:63]
    structlog.contextvars.bind_contextvars(worker=name)
    async with AsyncExitStack() as stack:
        opening = asyncio.create_task(_open(settings, name, stack))
        leaving = asyncio.create_task(leave.wait())
        try:
            await asyncio.wait([opening, leaving], return_when=asyncio.FIRST_COMPLETED)
            if opening.done():
                await opening.result().run(leave)
        finally:
            await stop(opening)
            await stop(leaving)


async def _open(settings: Settings, name: str, stack: AsyncExitStack) -> "Worker":
    for required in ("redis_url", "store_url", "fleet_key"):
        settings.need(required)
    for template in settings.prewarm:
        stock.resolve(template)
    home = stack.enter_context(locked_home(settings.home))
    progress = lambda line: log.info("building", step=line)  # noqa: E731
    kit = await in_own_thread(partial(ensure_kit, settings.cache, mirror=settings.mirror, progress=progress))
    driver = await driver_for(settings, await choose_accel(settings, kit))
    if shortfall := driver.jail.shortfall:
        if settings.require_jail:
            raise HostError(f"{shortfall}. For trusted jobs only, `--without-jail` runs them all the same")
        log.warning("VMMs are not fully jailed", cause=shortfall)
    if driver.accel == "tcg":
        log.warning("guests run under emulation, which is not a security boundary")
    machines = MachineFactory(driver, kit, home.machines, deadline_scale=settings.deadline_scale)
    await machines.sweep()
    stack.push_async_callback(machines.close)
    snapshotter = Snapshotter(machines)
    await snapshotter.parts.sweep()
    stack.push_async_callback(snapshotter.parts.settle)
    machines.space.add(OldestFirst(home.packages).shrink)
    fleet = await stack.enter_async_context(open_backends(settings))
    room = capacity(settings)
    listener = stack.enter_context(listen(settings.worker_listen))
    offer = WorkerRegistration(
        name=name,
        home=home.id,
        process=secrets.token_hex(8),
        capacity=room,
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
    )
    pool = WarmPool(machines, settings, room.memory)
    shop = await stack.enter_async_context(open_workshop(fleet, machines, snapshotter, pool, home))
    worker = Worker(offer, shop, listener)
    await worker.lease.acquire()
    stack.push_async_callback(worker.lease.resign)
    return worker


class Worker:
    def __init__(self, offer: WorkerRegistration, shop: Workshop, listener: socket.socket) -> None:
        self._listener = listener
        self._offer, self._shop, self._settings = offer, shop, shop.fleet.settings
        self._running = RunningAttempts(shop)
        self._webhooks = WebhookSender(shop.fleet)
        self._consumer = QueueConsumer(shop.fleet, offer.name)
        self.lease = Lease(offer, shop, self._running, self._consumer.consuming)
        self._consumer.on_consuming = shop.pool.on_change = self.lease.renew_now

    async def run(self, leave: asyncio.Event) -> None:
        lease = self.lease
        handlers = {celery_tasks.ATTEMPT: self._deliver, celery_tasks.WEBHOOK: self._webhooks.deliver}
        async with AsyncExitStack() as stack:
            keys, apps = self._shop.fleet.keys, (self._health_app(), sandbox_app(self._running.sandbox))
            await stack.enter_async_context(
                serving_worker(self._listener, self._offer.name, keys, self._settings, *apps)
            )
            await stack.enter_async_context(
                background(
                    lease.keep(),
                    lease.guard(),
                    lease.nudges.listen(),
                    self._shop.pool.run(),
                    PoolWarmer(self._shop).run(),
                    CacheCleaner(self._shop).run(),
                    trim_heap(),
                    send_unsent_events(self._shop.fleet),
                )
            )
            stack.push_async_callback(self._running.abandon)
            stack.push_async_callback(self._webhooks.close)
            stack.callback(setattr, lease, "leaving", True)
            consuming = asyncio.create_task(self._consumer.run(handlers))
            leaving = asyncio.create_task(leave.wait())
            for task in (consuming, leaving):
                stack.push_async_callback(stop, task)
            log.info("worker started", accel=self._offer.accel, **self._offer.capacity._asdict())
            await asyncio.wait([consuming, leaving], return_when=asyncio.FIRST_COMPLETED)
            log.info("draining before exit", attempts=len(self._running))
            lease.leaving = True
            lease.renew_now()
            await self._running.finish()
            await self._shop.rescuer.finish()
            if consuming.done():
                consuming.result()

    def _deliver(self, *attempts: tuple[str, int]) -> None:
        if not self.lease.leaving:  # otherwise the next renewal hands the jobs back
            for job, attempt in attempts:
                self._running.deliver(job, attempt, self.lease.id)

    def _unhealthy(self) -> str | None:
        if not self._shop.gate.is_open:
            return "cannot renew its lease"
        return None if self._consumer.consuming() else "not consuming its queue"

    def _health_app(self) -> Starlette:
        return health_app(
            self._unhealthy,
            lambda: self._unhealthy() or ("draining" if self.lease.draining else None),
            {
                "healthy": (
                    "1 while it holds its lease and consumes its queue",
                    lambda: not self._unhealthy(),
                ),
                "attempts": ("Attempts under way", lambda: len(self._running)),
                "unstored_disks": (
                    "Sandboxes' disks that it has yet to store",
                    lambda: len(self._shop.rescuer),
                ),
                "pooled_vms": ("VMs in its warm pool", lambda: sum(self._shop.pool.warm().values())),
            },
        )

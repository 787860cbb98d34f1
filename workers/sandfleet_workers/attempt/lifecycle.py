"""What every attempt does, be it of a job or of a sandbox: get a VM, use it, perhaps freeze it, let it go."""

import asyncio
import errno
import posixpath
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic

import structlog

from sandfleet.errors import SandfleetError
from sandfleet.models.spec import JobSpec
from sandfleet_store.ledger.leases.attempts import FAULT, Claim, Origin, Outcome, Spec
from sandfleet_store.runtime.aio import stop, uncancellable
from sandfleet_store.runtime.retries import RetryBackoff, retry_while_unavailable
from sandfleet_templates.models import Image

from ..guest import GuestError, GuestLost
from ..host.cores import CpuClaim
from ..masking import Masks
from ..network.namespace import GuestNetwork
from ..pool.template_versions import VersionDocument
from ..pool.warm_pool import VmKind
from ..sandbox import CommandDefaults, SandboxSession
from ..snapshots.errors import SnapshotDamaged
from ..snapshots.local import LocalSnapshot
from ..snapshots.store import StoredSnapshot
from ..vm.driver import DiskFull, Shape, VmFault
from ..vm.machine import Machine
from ..vm.startup import Unstartable
from .audit import AuditBuffer
from .authorization import authorize_start
from .egress import Egress
from .host_state import HostState, SuspendedCommand
from .outcomes import is_the_hosts, would_recur
from .secrets import AttemptSecrets, StartRefused
from .workshop import Workshop

log = structlog.get_logger()

_WITNESS_WITHIN = 10.0


@dataclass(frozen=True)
class AttemptSignals:
    """What the ledger asks of a running attempt."""

    cancel: asyncio.Event = field(default_factory=asyncio.Event)
    vacate: asyncio.Event = field(default_factory=asyncio.Event)  # freeze, if it can, and free its room


class Attempt(ABC, Generic[Spec]):
    _machine: Machine
    _kind: VmKind
    _defaults: CommandDefaults
    _egress: Egress

    def __init__(self, shop: Workshop, claim: Claim[Spec], orders: AttemptSignals) -> None:
        self._shop, self._claim, self._spec, self._orders = shop, claim, claim.spec, orders
        self._ledger = shop.fleet.ledger
        self._seconds = {"queued": claim.waited}
        driver = shop.machines.driver
        self._facts: dict[str, Any] = {"vmm": driver.vmm, "accel": driver.accel}
        self._state = HostState()
        self._masks = Masks()
        self._secrets = AttemptSecrets()
        self._granted_env: dict[str, str] = {}
        self._witness = AuditBuffer(shop.fleet, claim)
        self._session: SandboxSession | None = None
        self._teardown: asyncio.Task[None] | None = None

    @abstractmethod
    async def _use(self) -> Outcome:
        """Do the work, in a VM that is running."""

    @abstractmethod
    async def _conclude(self, outcome: Outcome) -> None:
        """Tell the ledger."""

    def _notice(self, line: str) -> None:
        """Tell the user, where there is a log."""

    async def run(self) -> None:
        """Cancelling this task abandons the attempt: it commits nothing, and still releases everything."""
        shipping = asyncio.create_task(self._witness.ship())
        try:
            outcome = await self._work_until_cancelled()
            if outcome.reason:  # it may quote the guest
                outcome = replace(outcome, reason=self._masks.text(outcome.reason))
            await self._conclude(outcome)
        finally:
            await uncancellable(self._clean_up(shipping))

    async def _clean_up(self, shipping: "asyncio.Task[None]") -> None:
        await stop(shipping)
        try:
            if self._teardown:
                await self._teardown
        finally:
            with suppress(TimeoutError):  # a worker that is cut off must still be able to stop
                await asyncio.wait_for(self._witness.flush(), _WITNESS_WITHIN)

    async def _work_until_cancelled(self) -> Outcome:
        work, cancel = asyncio.create_task(self._work()), asyncio.create_task(self._orders.cancel.wait())
        async with AsyncExitStack() as stack:
            for task in (cancel, work):
                stack.push_async_callback(stop, task)
            await asyncio.wait([work, cancel], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                return Outcome("cancelled", "cancelled on request")
            return self._blame(error) if (error := work.exception()) else work.result()

    async def _work(self) -> Outcome:
        self._secrets = await authorize_start(self._shop, self._claim)
        return await self._work_in_a_vm()

    async def _work_in_a_vm(self) -> Outcome:
        origin = self._claim.origin
        async with AsyncExitStack() as stack:
            await (self._start_from(origin, stack) if origin else self._start_afresh(stack))
            await self._take_charge(stack)
            stack.push_async_callback(self._close_session)
            self._take_up_state()
            return await self._use()

    async def _image(self, ref: str, stack: AsyncExitStack) -> Image:
        if not (held := self._claim.templates.get(ref)):
            return await self._shop.images.get(ref, self._notice)
        using = self._shop.versions.use(ref, held.id, VersionDocument.parse(ref, held.document))
        return await stack.enter_async_context(using)

    async def _start_afresh(self, stack: AsyncExitStack) -> None:
        spec = self._spec
        self._take_up_secrets(stack)
        with self._phase("template"):
            image = await self._image(self._claim.template, stack)
        with self._phase("start"):
            self._kind = VmKind(image, Shape(spec.cpus, spec.memory, spec.disk))
            tenant, most = self._claim.tenant, self._claim.rules.max_warm_shapes
            self._machine, self._facts["start"] = await self._shop.pool.take(self._kind, tenant, most)
            stack.callback(self._retire)
            await self._egress.open(self._machine.network, None)

    async def _start_from(self, origin: Origin, stack: AsyncExitStack) -> None:
        shop = self._shop
        with self._phase("fetch"):
            snapshot = await retry_while_unavailable(
                "fetching a snapshot", lambda: shop.shelf.fetch(origin.manifest, disk_only=origin.disk_only)
            )
        try:
            state = HostState.model_validate_json(await snapshot.host_state())
            # A boot has none of the processes that the state speaks of.
            gone = {"session": None, "gateway": None} if origin.disk_only else {}
            self._state = state.model_copy(update=gone)
            self._take_up_secrets(stack)
            self._kind = VmKind(snapshot.image, snapshot.shape)
            self._facts["start"] = "boot" if origin.disk_only else "restore"
            with self._phase("start"):
                resume = partial(
                    shop.snapshotter.resume,
                    snapshot,
                    disk_only=origin.disk_only,
                    fresh_identity=not origin.own,
                    connect=self._before_running_on,
                )
                self._machine = await shop.pool.make_room_for(self._kind, resume)
                stack.callback(self._retire)
        finally:
            snapshot.release()

    async def _before_running_on(self, network: GuestNetwork | None) -> None:
        """The last step before a snapshot is restored, at which its processes go on at once."""
        claim, spec = self._claim, self._spec
        await self._egress.open(network, self._state.gateway)
        if isinstance(spec, JobSpec) and claim.origin and claim.origin.own:
            # A failover that lost this would let a job that must not repeat anything resume twice.
            replicas = 0 if spec.max_faults else self._shop.fleet.settings.replicas
            use = partial(self._ledger.snapshots.use_suspension, claim.job, claim.token, replicas)
            if not await retry_while_unavailable("resuming a job", use):
                raise VmFault("the job has left this worker")
        await self._shop.gate.passage()

    def _take_up_secrets(self, stack: AsyncExitStack) -> None:
        """Those that its ancestors were given may live on in it, and are masked too."""
        state, opened = self._state, self._secrets.opened
        state.remember(self._secrets)
        state.salt = secrets.token_hex(16)
        self._masks = Masks([*state.masked, *(each.value for each in opened if each.secret.hosts)])
        self._egress = Egress(self._shop, self._claim, self._secrets, self._masks, self._witness)
        stack.push_async_callback(self._egress.close)

    async def _take_charge(self, stack: AsyncExitStack) -> None:
        shop, spec, origin = self._shop, self._spec, self._claim.origin
        stack.enter_context(shop.cores.running(self._machine.pid, CpuClaim(spec.priority, spec.cpus)))
        stack.push_async_callback(stop, asyncio.create_task(shop.gate.govern(self._machine)))
        if self._spec.disk_rate:
            await self._machine.throttle_disk(self._spec.disk_rate)
        env = await self._egress.configure_guest(self._machine.guest, again=bool(origin and origin.own))
        self._granted_env = env | {each.secret.name: each.in_guest for each in self._secrets.opened}

    def _inherited(self) -> HostState:
        """Where the defaults of its commands come from, after the spec and before the image."""
        return HostState()

    def _take_up_state(self) -> None:
        spec, image, state, inherited = self._spec, self._kind.image, self._state, self._inherited()
        cwd = posixpath.join(image.cwd, spec.cwd) if spec.cwd else inherited.cwd or image.cwd
        state.env, state.cwd = {**inherited.env, **spec.env}, cwd
        state.user = spec.user or inherited.user or image.user
        self._defaults = CommandDefaults(self._environment(image), cwd, state.user, spec.pids)
        if state.session:  # also under a job: somebody has to read what these processes write
            self._session = self._open_session()
        kept = {state.command.number} if state.command else set()
        if self._claim.origin:
            self._machine.guest.drop_calls(kept | set(self._session.numbers if self._session else ()))

    def _open_session(self) -> SandboxSession:
        return SandboxSession(
            self._machine.guest,
            self._defaults,
            state=self._state.session,
            gate=self._shop.gate,
            masks=self._masks,
        )

    async def _close_session(self) -> None:
        if self._session:
            await self._session.close()

    def _environment(self, image: Image) -> dict[str, str]:
        own = {name: value for name, value in self._state.env.items() if name not in self._spec.secrets}
        return {**image.env, **self._granted_env, **own}

    async def _capture(
        self, *, keep_running: bool = False, command: Callable[[], SuspendedCommand | None] = lambda: None
    ) -> LocalSnapshot:
        """If this raises, the VM runs on."""

        def state() -> bytes:
            now = {"session": self._session and self._session.save(), "command": command()}
            now["gateway"] = self._egress.save()
            return self._state.model_copy(update=now).model_dump_json().encode()

        with self._phase("freeze"):
            return await self._shop.snapshotter.recorder(self._machine).capture(
                state, keep_running=keep_running
            )

    async def _vacate(self, snapshot: LocalSnapshot) -> None:
        """End the VM and free its room, and only then spend the time to store its snapshot."""
        try:
            await self._close_session()
            await asyncio.shield(self._retire())
            job, token = self._claim.job, self._claim.token
            await retry_while_unavailable(
                "freeing room", lambda: self._ledger.attempts.free_resources(job, token)
            )
            await self._publish(snapshot)
        finally:
            snapshot.release()

    async def _publish(self, snapshot: LocalSnapshot) -> str:
        name = await self._store_parts(partial(self._upload, snapshot))
        log.info("snapshot stored", snapshot=name, paused=round(snapshot.paused, 4))
        return name

    async def _upload(self, snapshot: LocalSnapshot) -> StoredSnapshot:
        return await self._shop.shelf.upload(snapshot)

    async def _store_parts(self, upload: Callable[[], Awaitable[StoredSnapshot]]) -> str:
        """Make it durable. It may be the only copy of somebody's work, so this waits out a full disk too."""
        claim, snapshots = self._claim, self._ledger.snapshots
        name, outage = snapshots.new_id(), RetryBackoff("storing a snapshot")
        with self._phase("upload"):
            while True:
                try:
                    stored = await upload()
                    log.debug("snapshot uploaded", snapshot=name)
                    if (
                        await snapshots.publish(claim.job, claim.token, name, stored.manifest, stored.parts)
                        != "missing"
                    ):
                        return name
                except SnapshotDamaged:
                    raise
                except (SandfleetError, VmFault) as error:
                    await outage.wait(error)

    def _retire(self) -> "asyncio.Task[None]":
        """The VM goes while the result is stored, since neither needs the other."""
        if self._teardown is None:
            self._facts["usage"] = vars(self._machine.usage())
            self._facts["network"] = self._egress.report()
            self._teardown = asyncio.create_task(self._destroy())
        return self._teardown

    async def _destroy(self) -> None:
        clean = False
        try:
            await self._shop.pool.destroy(self._machine, self._kind)
            clean = True
        finally:
            self._witness.note("vm.removed", clean=clean, vmm=self._facts["vmm"], accel=self._facts["accel"])

    def _written(self) -> int:
        """The bytes that its VM took on the host's disk."""
        return int(self._facts.get("usage", {}).get("disk_used_bytes", 0))

    def _blame(self, error: BaseException) -> Outcome:
        """The one place that tells the job's own failures from the fleet's."""
        if isinstance(error, StartRefused):
            return Outcome("cancelled", str(error))
        if isinstance(error, GuestLost | GuestError | Unstartable):
            return Outcome("failed", str(error))
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            error = DiskFull(self._shop.spool)
        if isinstance(error, VmFault | SandfleetError):
            lasting = would_recur(error, self._written())
            outcome = Outcome(FAULT, str(error), lasting=lasting, anywhere=isinstance(error, SnapshotDamaged))
            certain = is_the_hosts(error, self._claim, started="start" in self._facts)
            return replace(outcome, by_tenant=not certain)
        log.error("attempt crashed", exc_info=error)
        reason = f"the worker failed with {type(error).__name__}; its log has the cause"
        return Outcome(FAULT, reason, by_tenant=True)

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._seconds[name] = time.monotonic() - start

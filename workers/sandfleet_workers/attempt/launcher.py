"""Gives an attempt a running VM: from the pool, from a snapshot, or by booting a build's image."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from secrets import token_hex
from typing import Any

from sandfleet.models.sandboxes import SandboxSpec
from sandfleet.models.spec.machine import MachineSpec
from sandfleet_store.ledger.leases.attempts import Claim, Origin
from sandfleet_store.runtime import tracing
from sandfleet_store.runtime.aio import stop
from sandfleet_store.runtime.retries import retry_while_unavailable
from sandfleet_templates.models import Image, Progress
from sandfleet_templates.progress import silent

from ..host.cores import CoreAllocator, CpuClaim
from ..host.lease_gate import LeaseGate
from ..masking import Masks
from ..network.namespace import GuestNetwork
from ..pool.base_uploader import BaseUploader
from ..pool.template_versions import TemplateImages
from ..pool.vm_kind import VmKind
from ..pool.warm_pool import WarmPool
from ..snapshots.snapshotter import Snapshotter
from ..snapshots.store import SnapshotStore
from ..vm.driver import Shape
from ..vm.machine import Machine
from .audit import AuditBuffer
from .egress import Egress
from .host_state import HostState
from .lifecycle import Attempt
from .secrets import AttemptSecrets
from .vm import AttemptVm


@dataclass(frozen=True)
class VmLauncher:
    """Leaving a block only starts to destroy its VM. `run_attempt` waits for that after the commit."""

    _pool: WarmPool
    _images: TemplateImages
    _snapshots: SnapshotStore
    _snapshotter: Snapshotter
    _bases: BaseUploader
    _gate: LeaseGate
    _make_egress: Callable[[Claim[Any], AttemptSecrets, Masks, AuditBuffer], Egress]
    _confirm_resume: Callable[[Claim[Any]], Awaitable[None]]
    _cores: CoreAllocator = field(default_factory=CoreAllocator)

    @asynccontextmanager
    async def start(self, attempt: Attempt[Any], progress: Progress = silent) -> AsyncIterator[AttemptVm]:
        """The VM that its spec asks for. `progress` hears of a stock template's first build."""
        origin = attempt.claim.origin
        await attempt.volumes.open()
        async with AsyncExitStack() as stack:
            get = self._resume(attempt, origin, stack) if origin else self._take(attempt, progress, stack)
            vm = await get
            with tracing.span("configure"):
                await self._configure(attempt, vm, stack)
                stack.push_async_callback(vm.close_session)
                vm.restore_processes(attempt.claim, self._gate, attempt.masks)
                await attempt.volumes.mount(vm)
            yield vm

    @asynccontextmanager
    async def boot(self, attempt: Attempt[Any], image: Image) -> AsyncIterator[AttemptVm]:
        """One of a build's VMs. Unless the block raises, it is gone before the next can start."""
        state, kind = HostState(), _kind(image, attempt.claim.spec)
        async with AsyncExitStack() as stack:
            egress = self._prepare_egress(attempt, state, stack)
            booted_at = self._gate.clock()
            machine, attempt.stats.start = await self._pool.boot(kind), "boot"
            vm = self._adopt(attempt, machine, kind, state, egress, stack, booted_at)
            await egress.open(machine.network, None)
            await self._configure(attempt, vm, stack)
            yield vm
        await vm.retire()

    async def _take(self, attempt: Attempt[Any], progress: Progress, stack: AsyncExitStack) -> AttemptVm:
        claim, stats, state = attempt.claim, attempt.stats, HostState()
        egress = self._prepare_egress(attempt, state, stack)
        with stats.phase("template"):
            using = self._images.use(
                claim.tenant, claim.template, claim.templates.get(claim.template), progress, claim.stock
            )
            kind = _kind(await stack.enter_async_context(using), claim.spec)
        if will_freeze := isinstance(claim.spec, SandboxSpec) or claim.spec.may_save_vm:
            self._bases.expect(claim.template)
        with stats.phase("start"):
            machine, stats.start = await self._pool.take(kind, claim.tenant, claim.rules.max_warm_shapes)
            vm = self._adopt(attempt, machine, kind, state, egress, stack)
            await egress.open(machine.network, None)
        if will_freeze:
            stack.enter_context(self._bases.storing(machine, claim.tenant))
        return vm

    async def _resume(self, attempt: Attempt[Any], origin: Origin, stack: AsyncExitStack) -> AttemptVm:
        async def connect(network: GuestNetwork | None) -> None:
            """The last step before the snapshot is restored, at which its processes continue at once."""
            await egress.open(network, state.gateway)
            await self._confirm_resume(attempt.claim)
            await self._gate.wait_open()

        with attempt.stats.phase("fetch"):
            fetch = partial(
                self._snapshots.fetch, attempt.claim.tenant, origin.manifest, disk_only=origin.disk_only
            )
            snapshot = await retry_while_unavailable("fetching a snapshot", fetch)
        with snapshot:
            state = HostState.model_validate_json(await snapshot.host_state())
            if origin.disk_only:  # a boot has none of the processes that the state describes
                state.session = state.gateway = None
            egress = self._prepare_egress(attempt, state, stack)
            kind = VmKind(snapshot.image, snapshot.shape)
            is_copy = not (origin.own or attempt.claim.graded)
            attempt.stats.start = "boot" if origin.disk_only else "restore"
            with attempt.stats.phase("start"):
                async with self._pool.making_room(kind):
                    machine = await self._snapshotter.resume(
                        snapshot, disk_only=origin.disk_only, fresh_identity=is_copy, connect=connect
                    )
                return self._adopt(attempt, machine, kind, state, egress, stack)

    def _prepare_egress(self, attempt: Attempt[Any], state: HostState, stack: AsyncExitStack) -> Egress:
        """The secrets that the VM's ancestors were given may live on in it, so they are masked too."""
        secrets = attempt.secrets
        attempt.volumes.add_secrets_to(state)
        state.remember(secrets)
        state.salt = token_hex(16)
        attempt.masks = Masks([*state.masked, *(each.value for each in secrets.opened if each.secret.hosts)])
        egress = self._make_egress(attempt.claim, secrets, attempt.masks, attempt.audit)
        stack.push_async_callback(egress.close)
        return egress

    def _adopt(
        self,
        attempt: Attempt[Any],
        machine: Machine,
        kind: VmKind,
        state: HostState,
        egress: Egress,
        stack: AsyncExitStack,
        booted_at: float | None = None,
    ) -> AttemptVm:
        destroy, stats, audit = partial(self._pool.destroy, machine, kind), attempt.stats, attempt.audit
        recorder = partial(self._snapshotter.recorder, tenant=attempt.claim.tenant)
        (meter := attempt.meter).start(machine, egress, booted_at)
        attempt.vm = vm = AttemptVm(
            machine, kind.image, state, egress, destroy, recorder, stats, audit, meter
        )
        stack.callback(vm.retire)
        return vm

    async def _configure(self, attempt: Attempt[Any], vm: AttemptVm, stack: AsyncExitStack) -> None:
        spec, machine = attempt.claim.spec, vm.machine
        stack.enter_context(self._cores.running(machine.pid, CpuClaim(spec.priority, spec.cpus)))
        stack.push_async_callback(stop, asyncio.create_task(self._gate.control(machine)))
        if spec.disk_rate:
            await machine.throttle_disk(spec.disk_rate)
        await vm.configure(attempt.secrets, again=attempt.claim.resumes)


def _kind(image: Image, spec: MachineSpec) -> VmKind:
    return VmKind(image, Shape(spec.cpus, spec.memory, spec.disk))

"""The VM of an attempt, with the host's side of it: its egress, its session and the state saved with it."""

import asyncio
import posixpath
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from sandfleet.models.sandboxes import SandboxSpec
from sandfleet_store.ledger.leases.attempts import Claim
from sandfleet_templates.models import Image
from sandfleet_templates.stock import docker

from ..host.lease_gate import LeaseGate
from ..masking import Masks
from ..network.guest_setup import containers
from ..sandbox.session.session import CommandDefaults, SandboxSession
from ..snapshots.local import LocalSnapshot
from ..snapshots.recorder import Recorder
from ..vm.machine import Machine
from .audit import AuditBuffer
from .egress import Egress
from .host_state import HostState, SuspendedCommand
from .meter import AttemptMeter
from .score import grader_variables
from .secrets import AttemptSecrets
from .stats import AttemptStats


@dataclass(repr=False)
class AttemptVm:
    machine: Machine
    image: Image
    state: HostState
    egress: Egress
    _destroy: Callable[[], Awaitable[None]]
    _recorder: Callable[[Machine], Recorder]
    _stats: AttemptStats
    _audit: AuditBuffer
    _meter: AttemptMeter
    granted_env: dict[str, str] = field(default_factory=dict)  # for its network and its secrets
    granted_to_containers: dict[str, str] = field(default_factory=dict)
    defaults: CommandDefaults = field(init=False)
    session: SandboxSession | None = None
    teardown: "asyncio.Task[None] | None" = None

    @property
    def recorder(self) -> Recorder:
        return self._recorder(self.machine)

    async def configure(self, secrets: AttemptSecrets, *, again: bool) -> None:
        """Give the guest the files for its network. `again` lets a guest that refuses them go on."""
        guest, given = self.machine.guest, {each.secret.name: each.in_guest for each in secrets.opened}
        self.granted_env = await self.egress.configure_guest(guest, again=again) | given
        self.granted_to_containers = containers.variables(self.egress.network.packages) | given
        if docker.MARKER in self.image.env:
            await self.egress.configure_containers(guest, given, again=again)

    def renew_variables(self, claim: Claim[Any]) -> None:
        """For a sandbox's later commands, after `configure`."""
        assert self.session
        self.defaults = self.session.defaults = self._command_defaults(claim)

    def _command_defaults(self, claim: Claim[Any]) -> CommandDefaults:
        state = self.state
        assert state.cwd is not None and state.user is not None  # noqa: PT018
        env = {**self.image.env, **_environment(claim, self.granted_env, state.env)}
        in_services = _environment(claim, self.granted_to_containers, state.env)
        return CommandDefaults(env, state.cwd, state.user, claim.spec.pids, in_services)

    def restore_processes(self, claim: Claim[Any], gate: LeaseGate, masks: Masks) -> None:
        """Set the defaults of new commands, and attach to those that were running in its snapshot."""
        spec, state, image, guest = claim.spec, self.state, self.image, self.machine.guest
        is_sandbox = isinstance(spec, SandboxSpec)
        inherited = state if is_sandbox else HostState()
        service = None if is_sandbox else spec.service
        cwd, user = (None, None) if service else (spec.cwd, spec.user)  # which are then the container's
        state.cwd = posixpath.join(image.cwd, cwd) if cwd else inherited.cwd or image.cwd
        state.env, state.user = {**inherited.env, **spec.env}, user or inherited.user or image.user
        defaults = self._command_defaults(claim)
        self.defaults = defaults.in_service(service, spec.cwd, spec.user)
        if is_sandbox or state.session:  # also under a job: somebody has to read what these processes write
            self.session = SandboxSession(
                guest,
                defaults,
                state=state.session,
                gate=gate,
                masks=masks,
                denied_since=self.egress.denied_since,
            )
        if claim.origin:
            kept = {state.command.number} if state.command else set()
            guest.drop_calls(kept.union(self.session.numbers if self.session else ()))

    async def close_session(self) -> None:
        if self.session:
            await self.session.close()

    async def capture(
        self, *, keep_running: bool = False, command: Callable[[], SuspendedCommand | None] = lambda: None
    ) -> LocalSnapshot:
        """If this raises, the VM runs on."""

        def state() -> bytes:
            now = {"session": self.session and self.session.save(), "command": command()}
            now["gateway"] = self.egress.save()
            return self.state.model_copy(update=now).model_dump_json().encode()

        with self._stats.phase("freeze"):
            return await self.recorder.capture(state, keep_running=keep_running)

    def retire(self) -> "asyncio.Task[None]":
        """Start to destroy it, once. It goes while the result is stored, since neither needs the other."""
        if self.teardown is None:
            self._meter.stop(self.machine)
            self._stats.usage = self.machine.usage()
            self._stats.network = self.egress.report() or self._stats.network  # of a build's earlier step
            self.teardown = asyncio.create_task(self._tear_down())
        return self.teardown

    async def _tear_down(self) -> None:
        clean = False
        try:
            await self._destroy()
            clean = True
        finally:
            self._audit.note("vm.removed", clean=clean, vmm=self._stats.vmm, accel=self._stats.accel)


def _environment(claim: Claim[Any], granted: dict[str, str], own: dict[str, str]) -> dict[str, str]:
    if isinstance(claim.spec, SandboxSpec):
        return granted | {name: value for name, value in own.items() if name not in claim.spec.secrets}
    traced = {"TRACEPARENT": claim.traceparent} if claim.traceparent else {}
    facts = {"SANDFLEET_JOB_ID": claim.job, "SANDFLEET_ATTEMPT": str(claim.attempt)}
    return traced | facts | granted | own | (grader_variables(claim) if claim.graded else {})

"""The processes and connections of one VM, in a form that can be saved with it."""

import asyncio
import hashlib
import posixpath
import shlex
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import structlog

from sandfleet.errors import Conflict, NotFound, QuotaExceeded
from sandfleet.models.guest.processes import ConnectionSpec, ProcessSpec

from ...guest import Guest, GuestContext, GuestError
from ...host.lease_gate import LeaseGate
from ...masking import Masks
from ..code.interpreter import Interpreter
from .command import DeniedSince, SessionCommand
from .ended import EndedResults
from .files import SessionFiles
from .state import CommandFacts, CommandState, InboxState, SessionState
from .tunnel import Tunnel

log = structlog.get_logger()

MOST_RUNNING = 128
MOST_CONNECTIONS = 128
_MOST_REQUESTS = 1024
_COMMAND_SHOWN, _VARIABLES_SHOWN = 1000, 4000


@dataclass(frozen=True)
class CommandDefaults:
    env: Mapping[str, str] = field(repr=False)
    cwd: str
    user: str
    pids: int
    service_env: Mapping[str, str] = field(default_factory=dict, repr=False)  # over a container's own
    service: str | None = None

    def in_service(
        self, name: str | None, cwd: str | None = None, user: str | None = None
    ) -> "CommandDefaults":
        """A container has its own folder, user and variables in place of the template's."""
        return (
            replace(self, env=self.service_env, cwd=cwd or "", user=user or "", service=name)
            if name
            else self
        )

    def context(self, cwd: str | None = None, user: str | None = None) -> GuestContext:
        return GuestContext(
            posixpath.join(self.cwd, cwd) if cwd else self.cwd, user or self.user, self.service
        )


class SandboxSession:
    def __init__(
        self,
        guest: Guest,
        defaults: CommandDefaults,
        *,
        state: bytes | None = None,
        gate: LeaseGate,
        masks: Masks | None = None,
        denied_since: DeniedSince = lambda _: [],
    ) -> None:
        saved = SessionState.model_validate_json(state) if state else SessionState()
        self.guest, self.gate, self.defaults = guest, gate, defaults
        self.masks, self.denied_since = masks or Masks(), denied_since
        self.files = SessionFiles(guest, defaults, self.masks)
        self.commands = {
            each.facts.id: SessionCommand(each, guest, gate, self.masks, denied_since)
            for each in saved.commands
        }
        self._tunnels: dict[str, Tunnel] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._requests: set[asyncio.Task[Any]] = set()
        self._starting, self._connecting = asyncio.Lock(), asyncio.Lock()
        self._shut = self._closed = False
        self._touch()
        # Each call would otherwise look at all the commands that are remembered.
        self._unfinished = {id: each for id, each in self.commands.items() if not each.outbox.over}
        finished = [each for each in self.commands.values() if each.outbox.over]
        finished.sort(key=lambda each: each.facts.finished_at or each.facts.started_at)
        sizes = {each.facts.id: each.outbox.size for each in finished}
        self._ended = EndedResults(sizes, saved.forgotten, lambda id: self.commands[id].facts.delivered)
        for command in self._live:
            self._launch(command.run, partial(self._note_end, command))
        self.code = Interpreter(
            saved.code,
            guest,
            gate,
            self.masks,
            lambda: self.defaults,
            self._launch,
            self._touch,
            denied_since,
        )

    @property
    def _live(self) -> list[SessionCommand]:
        return [command for command in self._unfinished.values() if not command.outbox.over]

    @property
    def numbers(self) -> set[int]:
        """The calls that it has taken up. After a restore, any other has lost its peer."""
        return {command.facts.number for command in self._live} | self.code.numbers

    @property
    def busy(self) -> bool:
        return self.code.busy or any(command.running for command in self._unfinished.values())

    @property
    def is_open(self) -> bool:
        return not (self._shut or self._closed or self.guest.channel.failure)

    def idle_for(self) -> float:
        if self._requests or self._tunnels or self.busy:
            return 0.0
        return time.monotonic() - self._last_active

    def _touch(self) -> None:
        self._last_active = time.monotonic()

    def save(self) -> bytes:
        commands = [command.save() for command in self.commands.values()]
        state = SessionState(commands=commands, forgotten=list(self._ended.forgotten), code=self.code.save())
        return state.model_dump_json().encode()

    def shut(self) -> None:
        """Break off every request and refuse new ones, so that no client learns what a snapshot may lack."""
        if not self._shut:
            self._shut = True
            for request in self._requests:
                request.cancel()

    def reopen(self) -> None:
        self._shut = False

    async def close(self) -> None:
        self.shut()
        self._closed = True
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    @contextmanager
    def serving(self, request: asyncio.Task[Any]) -> Iterator[None]:
        """Count a request as activity. Shutting the session cancels it."""
        if len(self._requests) >= _MOST_REQUESTS:
            raise QuotaExceeded(f"the sandbox is serving {_MOST_REQUESTS} requests already")
        self._requests.add(request)
        try:
            yield
        finally:
            self._requests.discard(request)
            self._touch()

    def command(self, id: str) -> SessionCommand:
        if id in self._ended.forgotten:
            raise NotFound(f"process {id} has ended, and its result has made room for later ones")
        if id not in self.commands:
            raise NotFound(f"the sandbox has no process {id}; a reset discards those that its snapshot lacks")
        return self.commands[id]

    async def start(self, spec: ProcessSpec, *, background: bool = False) -> SessionCommand:
        """Start a process, unless an earlier request with this id has."""
        with_pid = background and self.guest.tells_pids
        fingerprint = hashlib.sha256(spec.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:32]
        async with self._starting:
            if spec.id not in self.commands and spec.id not in self._ended.forgotten:
                command = await self._spawn(spec, fingerprint, with_pid)
                self.commands[spec.id] = self._unfinished[spec.id] = command
                self._launch(command.run, partial(self._note_end, command))
        command = self.command(spec.id)
        if command.facts.fingerprint != fingerprint:
            raise Conflict(f"the id {spec.id} belongs to another process of this sandbox")
        return command

    async def _spawn(self, spec: ProcessSpec, fingerprint: str, with_pid: bool) -> SessionCommand:
        if len(self._live) >= MOST_RUNNING:
            raise QuotaExceeded(f"the sandbox runs {MOST_RUNNING} commands already; wait for one, or kill it")
        stays_open = spec.interactive or spec.terminal is not None
        has_input = stays_open or spec.stdin is not None
        defaults = self.defaults.in_service(spec.service)
        process = await self.guest.spawn(
            defaults.context(spec.cwd, spec.user),
            spec.argv,
            env={**defaults.env, **spec.env},
            pids=defaults.pids,
            interactive=has_input,
            terminal=(spec.terminal.rows, spec.terminal.cols) if spec.terminal else None,
            tell_pid=with_pid,
        )
        shown = spec.command if isinstance(spec.command, str) else shlex.join(spec.command)
        facts = CommandFacts(
            id=spec.id,
            number=process.number,
            fingerprint=fingerprint,
            command=shown[:_COMMAND_SHOWN],
            cwd=spec.cwd,
            env=spec.env if len(repr(spec.env)) <= _VARIABLES_SHOWN else None,
            terminal=spec.terminal is not None,
            time_left=spec.timeout,
            started_at=datetime.now(UTC),
        )
        stdin = (spec.stdin or "").encode()
        inbox = InboxState(offset=len(stdin), pending=stdin, closing=not stays_open, closed=not has_input)
        return SessionCommand(
            CommandState(facts=facts, inbox=inbox),
            self.guest,
            self.gate,
            self.masks,
            self.denied_since,
            process,
        )

    def _note_end(self, command: SessionCommand) -> None:
        if command.outbox.over:
            del self._unfinished[command.facts.id]
            for id in self._ended.add(command.facts.id, command.outbox.size):
                del self.commands[id]

    def tunnel(self, id: str) -> Tunnel:
        if id not in self._tunnels:
            raise NotFound(f"the sandbox has no connection {id}; a freeze ends its connections")
        return self._tunnels[id]

    async def connect(self, spec: ConnectionSpec) -> None:
        async with self._connecting:
            if spec.id in self._tunnels:
                return
            if len(self._tunnels) >= MOST_CONNECTIONS:
                raise QuotaExceeded(f"the sandbox has {MOST_CONNECTIONS} connections already")
            try:
                self._tunnels[spec.id] = tunnel = Tunnel(await self.guest.connect(spec.port, spec.service))
            except GuestError as error:
                raise Conflict(self.masks.text(str(error))) from None
            self._launch(tunnel.run, partial(self._tunnels.pop, spec.id))

    def _launch(
        self, work: Callable[[], Coroutine[Any, Any, None]], afterwards: Callable[[], object] = lambda: None
    ) -> None:
        async def run() -> None:
            try:
                await work()
            except Exception:
                if not self.guest.channel.failure:  # which the VM's owner hears of, and reports
                    log.exception("a process or connection of the sandbox failed")
            afterwards()
            self._touch()

        task = asyncio.create_task(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

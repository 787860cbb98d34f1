"""The life of a sample's sandbox, as Inspect drives it."""

import asyncio
import getpass
import logging
import secrets
import shlex
import socket
import sys
from collections.abc import Coroutine, Iterator
from contextlib import AsyncExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeVar, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxUnavailableError,
    sandboxenv,
)

from .. import AsyncClient, AsyncSandbox, Conflict, InvalidRequest, NotFound, QuotaExceeded, SandfleetError
from ..models.sandboxes import SandboxState
from ._config import SandboxDescription, SandfleetConfig, describe
from ._guest import MOST_COMMANDS, InspectCommands, Place, service_error
from ._plan import SamplePlan, metadata_variables, plan_sample, reads_metadata

T = TypeVar("T")
Config = SandboxEnvironmentConfigType | None

_OWNER, _RUN = "inspect-owner", "inspect-run"
# In the order in which a sandbox passes through them, so that a listing of each in turn misses none.
_NOT_DESTROYED: tuple[SandboxState, ...] = ("held", "queued", "running", "frozen", "lost")
_GRACE = 30.0

_log = logging.getLogger(__name__)


@dataclass
class _EvalRun:
    """What the samples of one configuration share."""

    config: Config
    described: SandboxDescription
    id: str = field(default_factory=lambda: f"run_{secrets.token_hex(8)}")
    has_waited: bool = False
    _plans: dict[str, SamplePlan] = field(default_factory=dict)  # by the variables from a sample's metadata
    _planning: dict[str, asyncio.Lock] = field(default_factory=dict)

    @classmethod
    async def prepare(cls, config: Config) -> Self:
        """A wrong template, address or token should end the evaluation, and not each of its samples."""
        run = cls(config, describe(config))
        if reads_metadata(run.described):
            async with AsyncClient() as fleet:
                await fleet.ping()
        else:
            await run.plan({})
        return run

    async def plan(self, metadata: dict[str, str]) -> SamplePlan:
        variables = metadata_variables(self.described, metadata)
        async with self._planning.setdefault(key := repr(sorted(variables.items())), asyncio.Lock()):
            if key not in self._plans:
                async with AsyncClient() as fleet:
                    self._plans[key] = await plan_sample(fleet, self.described, variables)
        return self._plans[key]

    def waiting(self, why: object) -> None:
        if not self.has_waited:
            self.has_waited = True
            _log.warning("Samples wait for Sandfleet: %s", why)


# Inspect carries what `task_init` binds over to that configuration's samples and to its `task_cleanup`.
_current_run = ContextVar[_EvalRun | None]("sandfleet_run", default=None)


def _owner() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = "unknown"
    return f"{user}@{socket.gethostname()}"


async def _cancelled_once(work: Coroutine[Any, Any, T]) -> T:
    """Inspect cancels every await of an interrupted sample, also those with which the SDK would clean up."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        task.cancel()
        with anyio.move_on_after(_GRACE, shield=True):
            await asyncio.gather(task, return_exceptions=True)
        raise


class _SetupError(Exception):
    """Inspect logs an error's `message`, and the `repr` of one that has none."""

    @property
    def message(self) -> str:
        return str(self)


@contextmanager
def _errors_as(kind: type[BaseException]) -> Iterator[None]:
    try:
        if anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
            raise InvalidRequest("the SDK needs asyncio; unset INSPECT_ASYNC_BACKEND")
        yield
    except SandfleetError as error:
        raise kind(f"sandfleet: {error}") from None


async def _find(fleet: AsyncClient, labels: dict[str, str]) -> list[str]:
    listings = [fleet.sandboxes(state=state, labels=labels) for state in _NOT_DESTROYED]
    return list({box.id: None for listing in listings async for box in listing})


async def _destroy(fleet: AsyncClient, ids: list[str]) -> None:
    boxes = [await fleet.get_sandbox(id, check=False) for id in ids]
    await asyncio.gather(*(box.destroy() for box in boxes))


async def _sandbox(fleet: AsyncClient, run: _EvalRun, fields: dict[str, Any]) -> AsyncSandbox:
    while True:
        try:
            return await fleet.sandbox(on_waiting=run.waiting, **fields)
        except QuotaExceeded as error:
            run.waiting(error)
            await asyncio.sleep(error.retry_after or 5)


async def _running(box: AsyncSandbox, places: dict[str, Place]) -> dict[str, Place]:
    """As under Docker, a service that has done its work is no environment. The first must be one."""
    running: dict[str, Place] = {}
    for name, place in places.items():
        if not (place.service and (error := await service_error(box, place.service))):
            running[name] = place
        elif not running:
            raise error
    return running


@sandboxenv(name="sandfleet")
class SandfleetEnvironment(SandboxEnvironment):
    """A sample's VM, or a `service` in it. `box` is the SDK's handle of the VM, for snapshots and ports."""

    def __init__(self, fleet: AsyncClient, box: AsyncSandbox, place: Place, turns: asyncio.Semaphore) -> None:
        super().__init__()
        self.box, self.service = box, place.service
        self._fleet, self._guest = fleet, InspectCommands(box, place, turns)

    @classmethod
    def is_docker_compatible(cls) -> bool:
        return True

    @classmethod
    def config_files(cls) -> list[str]:
        composed = [f"{prefix}compose.{suffix}" for prefix in ("", "docker-") for suffix in ("yaml", "yml")]
        return ["sandfleet.yaml", "sandfleet.yml", *composed, "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> SandfleetConfig:
        return SandfleetConfig.parse(config)

    @classmethod
    async def task_init(cls, task_name: str, config: Config) -> None:
        with _errors_as(_SetupError):
            _current_run.set(await _cancelled_once(_EvalRun.prepare(config)))

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Config, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        run = _current_run.get()
        if not run or run.config != config:
            run = await _cancelled_once(_EvalRun.prepare(config))
        plan = await _cancelled_once(run.plan(metadata))
        names = {"inspect-task": task_name, "inspect-sample": str(metadata.get("__sample_id__", ""))}
        labels = {
            **plan.fields.get("labels", {}),
            **{key: name.replace("\0", "")[:200] for key, name in names.items()},
            _OWNER: _owner(),
            _RUN: run.id,
        }
        return await _cancelled_once(cls._start(run, plan.fields | {"labels": labels}, plan.places))

    @classmethod
    async def _start(
        cls, run: _EvalRun, fields: dict[str, Any], places: dict[str, Place]
    ) -> dict[str, SandboxEnvironment]:
        async with AsyncExitStack() as stack:
            fleet, turns = await stack.enter_async_context(AsyncClient()), asyncio.Semaphore(MOST_COMMANDS)
            box = await stack.enter_async_context(await _sandbox(fleet, run, fields))
            running = await _running(box, places)
            stack.pop_all()
        return {name: cls(fleet, box, place, turns) for name, place in running.items()}

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: Config, environments: dict[str, SandboxEnvironment], interrupted: bool
    ) -> None:
        by_box = {each.box.id: each for each in (one.as_type(cls) for one in environments.values())}
        for each in by_box.values():
            with anyio.move_on_after(_GRACE, shield=True):
                try:
                    async with each._fleet:
                        await each.box.destroy()
                except SandfleetError as error:  # the sample's result stands, and `task_cleanup` tries again
                    _log.warning("Could not destroy the sandbox %s: %s", each.box.id, error)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: Config, cleanup: bool) -> None:
        if not (run := _current_run.get()):
            return
        async with AsyncClient() as fleet:
            left = await _find(fleet, {_RUN: run.id})
            if cleanup:
                await _destroy(fleet, left)
            elif left:
                print(
                    f"Sandfleet keeps {len(left)} of this run's sandboxes until they expire.\n"
                    f"  list:    sandfleet sandbox list -l {_RUN}={run.id}\n"
                    "  enter:   sandfleet sandbox shell ID\n"
                    f"  destroy: inspect sandbox cleanup sandfleet {run.id}",
                    file=sys.stderr,
                )

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        """Without an id, only what this user started on this machine: a tenant is shared with colleagues."""
        with _errors_as(SystemExit):
            async with AsyncClient() as fleet:
                if id and not id.startswith("run_"):
                    ids = [id]
                else:
                    ids = await _find(fleet, {_RUN: id} if id else {_OWNER: _owner()})
                await _destroy(fleet, ids)
        print("\n".join(f"Destroyed {id}" for id in ids) or "No sandbox was left to destroy")

    async def _call(self, work: Coroutine[Any, Any, T]) -> T:
        """A fleet that is out of reach stays the SDK's error, which fails the sample and not the model."""
        try:
            return await _cancelled_once(work)
        except (Conflict, NotFound) as error:
            raise SandboxUnavailableError(str(error)) from None

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        return await self._call(self._guest.exec(cmd, input, cwd, env or {}, user, timeout))

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        await self._call(self._guest.write(file, contents, user))

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        content = await self._call(self._guest.read(file, user))
        return content.decode() if text else content

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        argv = ["sandfleet", "sandbox", "shell", self.box.id, *(["--user", user] if user else [])]
        argv += ["--service", self.service] if self.service else []
        return SandboxConnection(type="sandfleet", command=shlex.join(argv), container=self.box.id)

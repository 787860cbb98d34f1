"""Sandboxes in the asyncio client, which holds the logic of both. `Sandbox` has the longer docstrings."""

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from ..errors import Conflict, InvalidRequest, Pending, SandfleetError, Unavailable, Undelivered
from ..keywords import NetworkOption, Pathlike
from ..models.guest.processes import ExecResult, FileStatus, ProcessStatus
from ..models.sandboxes import (
    Extend,
    Fork,
    MetricsSample,
    Reset,
    Resume,
    SandboxPage,
    SandboxSpec,
    SandboxState,
    SandboxStatus,
    Snapshot,
    TakeSnapshot,
)
from ..transfer.sandbox_files import Chunks, SandboxFiles, as_async
from ..transfer.uploads import with_uploads
from ..transport.forward import Forward, OnError, forwarding
from ..transport.session import ApiSession, route_of
from .cells import AsyncCodeCalls
from .files import AsyncFileCalls
from .previews import AsyncPreviewCalls
from .processes import AsyncProcess, OnOutput, draft_process

T = TypeVar("T")

_BUTTONS = {"left": 1, "middle": 2, "right": 3, "wheel-up": 4, "wheel-down": 5}
_DESKTOP_TIMEOUT = 600


class AsyncSandbox(AsyncCodeCalls, AsyncFileCalls, AsyncPreviewCalls):
    """`Sandbox` for asyncio. Its `state` is the last that this handle saw; `status` asks the server."""

    def __init__(self, session: ApiSession, id: str, state: SandboxState | None = None) -> None:
        self._session, self._route = session, route_of("sandbox", "sandboxes", id)
        self._files = partial(SandboxFiles, session, self._route)
        self.id = id
        self.state = state

    def __repr__(self) -> str:
        return f"AsyncSandbox({self.id!r})"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.destroy()

    async def _request(self, method: str, tail: str = "", **request: Any) -> SandboxStatus:
        return self._seen(await self._session.call(method, self._route + tail, **request))

    def _seen(self, answer: object) -> SandboxStatus:
        status = SandboxStatus.model_validate(answer)
        self.state = status.state
        return status

    async def _waking(self, call: Awaitable[T]) -> T:
        answer = await call
        self.state = "running"
        return answer

    async def status(self) -> SandboxStatus:
        """The sandbox as it is now. Asking does not wake it."""
        return await self._request("GET")

    async def metrics(self) -> list[MetricsSample]:
        """Its use of CPU, memory and disk, every 5 s from the first call on. Asking does not wake it."""
        return await self._session.listing(f"{self._route}/metrics", "samples", MetricsSample)

    async def exec(
        self,
        command: str | Sequence[str],
        *,
        stdin: bytes | str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Pathlike | None = None,
        user: str | None = None,
        timeout: float | str | None = None,
        on_output: OnOutput | None = None,
        service: str | None = None,
    ) -> ExecResult:
        """Run a command to its end. A failure or a timeout is a result, and a cancel kills it."""
        spec, rest = draft_process(
            command, stdin, env=env, cwd=cwd, user=user, timeout=timeout, service=service
        )
        process = AsyncProcess(self._session, self._route, spec.id, followed=True)
        return await self._waking(process._run(spec, rest, on_output))

    async def spawn(
        self,
        command: str | Sequence[str],
        *,
        stdin: bytes | str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Pathlike | None = None,
        user: str | None = None,
        timeout: float | str | None = None,
        interactive: bool = False,
        terminal: tuple[int, int] | None = None,
        followed: bool | float = False,
        service: str | None = None,
    ) -> AsyncProcess:
        """Start a command in the background. `interactive` or a `terminal` keeps its input open."""
        options = {"env": env, "cwd": cwd, "user": user, "timeout": timeout, "service": service}
        spec, rest = draft_process(command, stdin, interactive=interactive, terminal=terminal, **options)
        process = AsyncProcess(self._session, self._route, spec.id, followed=followed)
        await self._waking(process._start(spec))
        if rest:
            with suppress(Conflict):  # it need not read all of its input
                await process._write(rest, close=not (interactive or terminal))
        return process

    def process(self, id: str) -> AsyncProcess:
        """A handle on a process that any client started. This makes no request."""
        return AsyncProcess(self._session, self._route, id)

    async def processes(self) -> list[ProcessStatus]:
        """The processes that run and those that ended last, oldest first."""
        return await self._waking(
            self._session.listing(f"{self._route}/processes", "processes", ProcessStatus)
        )

    async def write(
        self,
        path: Pathlike,
        data: bytes | str,
        *,
        mode: int | None = None,
        user: str | None = None,
        xattrs: Mapping[str, str] | None = None,
        service: str | None = None,
    ) -> None:
        """Replace a file in one step, making its folders."""
        await self._waking(self._files(service).write(path, data, mode, user, xattrs))

    async def write_chunks(
        self,
        path: Pathlike,
        chunks: Chunks,
        *,
        mode: int | None = None,
        user: str | None = None,
        xattrs: Mapping[str, str] | None = None,
        service: str | None = None,
    ) -> None:
        """As `write`, with content that is never whole in memory. An outage meanwhile is not retried."""
        chunks = chunks if isinstance(chunks, AsyncIterable) else as_async(chunks)
        await self._waking(self._files(service).write_chunks(path, chunks, mode, user, xattrs))

    def read_chunks(
        self, path: Pathlike, *, offset: int = 0, length: int | None = None, service: str | None = None
    ) -> AsyncGenerator[bytes, None]:
        """As `read`, in pieces as they arrive. An outage after the first is not retried."""
        return self._files(service).read_chunks(path, offset, length)

    async def read(
        self, path: Pathlike, *, offset: int = 0, length: int | None = None, service: str | None = None
    ) -> bytes:
        """A file, or at most `length` bytes of it from `offset` on. `download` streams a large one."""
        return await self._waking(self._files(service).read(path, offset, length))

    async def stat(self, path: Pathlike, *, service: str | None = None) -> FileStatus:
        """What is at a path. Raises NotFound where nothing is."""
        return await self._waking(self._files(service).stat(path))

    async def upload(
        self,
        source: Pathlike,
        path: Pathlike | None = None,
        *,
        user: str | None = None,
        service: str | None = None,
    ) -> None:
        """Copy a local file, or a folder's content, to `path`. A file sent to a folder goes inside it."""
        await self._waking(self._files(service).upload(source, path, user))

    async def download(
        self, path: Pathlike, target: Pathlike, *, outside_links: bool = False, service: str | None = None
    ) -> Path:
        """Copy a file, or a folder's content, to the local `target`, and return where it is."""
        return await self._waking(self._files(service).download(path, target, outside_links))

    def forward(
        self,
        port: int,
        local_port: int = 0,
        *,
        host: str = "127.0.0.1",
        on_error: OnError | None = None,
        service: str | None = None,
    ) -> AbstractAsyncContextManager[Forward]:
        """Within the block, connections to a local port lead to `port` on the guest's loopback."""
        return forwarding(self._session, self._route, port, service, Forward(host, local_port), on_error)

    async def _desktop_tool(self, argv: list[str], stdin: str | None = None) -> bytes:
        end = await self.exec(argv, stdin=stdin, timeout=_DESKTOP_TIMEOUT)
        said = end.stderr.decode(errors="replace").strip()[:500]
        if end.exit_code == 127:
            raise InvalidRequest(f"this sandbox has no desktop ({said}); use the template `desktop`")
        if "No such key name" in said:  # xdotool exits with 0 all the same
            raise InvalidRequest(said)
        if end.exit_code or end.timed_out:
            raise SandfleetError(f"{argv[0]} failed in the sandbox: {said or end.reason}")
        if end.truncated:
            raise Undelivered(f"part of what {argv[0]} wrote in the sandbox was dropped; try again")
        return end.stdout

    async def screenshot(self) -> bytes:
        """The screen of the `desktop` template, as PNG."""
        return await self._desktop_tool(["scrot", "--pointer", "-"])

    async def click(self, x: int, y: int, *, button: str = "left", count: int = 1) -> None:
        """Click at a pixel. `button` is left, middle, right, wheel-up or wheel-down."""
        if button not in _BUTTONS:
            raise InvalidRequest(f"button: must be one of {', '.join(_BUTTONS)}")
        if not all(isinstance(number, int) for number in (x, y, count)) or min(x, y, count - 1) < 0:
            raise InvalidRequest("x and y are whole pixels from the top left, and count is 1 or more")
        await self._desktop_tool(
            f"xdotool mousemove {x} {y} click --repeat {count} {_BUTTONS[button]}".split()
        )

    async def type(self, text: str) -> None:
        """Type into the window that has the focus."""
        await self._desktop_tool(
            ["xdotool", "type", "--file", "-"], text.replace("\r\n", "\n").replace("\n", "\r")
        )

    async def press(self, keys: str) -> None:
        """Press a key or a combination by its X11 names, such as `Return` or `ctrl+l`."""
        if len(keys.split()) != 1:
            raise InvalidRequest("keys: give one combination, such as Return or ctrl+l")
        await self._desktop_tool(["xdotool", "key", "--", keys])

    async def freeze(self) -> SandboxStatus:
        """Save it with its processes and end its VM. Returns when the snapshot is durable."""
        return await self._request("POST", "/freeze")

    async def pause(self, *, disk_only: bool = False) -> SandboxStatus:
        """Freeze it, and stop its lifetime. Nothing but `resume` wakes it."""
        return await self._request("POST", "/pause", body={"disk_only": disk_only})

    async def resume(self, *, disk_only: bool = False, lifetime: float | str | None = None) -> SandboxStatus:
        """Wait until it runs. `disk_only` boots its files afresh. `lifetime` is for one that is paused."""
        body = Resume.parse({"disk_only": disk_only, "lifetime": lifetime}).model_dump(exclude_none=True)
        return await self._request("POST", "/resume", body=body)

    async def extend(self, lifetime: float | str | None) -> SandboxStatus:
        """Set the end of its life, counted from now. With None it is kept for as long as it is in use."""
        return await self._request("POST", "/extend", body=Extend.parse({"lifetime": lifetime}).model_dump())

    async def set_network(self, network: NetworkOption | None) -> SandboxStatus:
        """Replace what it may reach. Connections that are no longer allowed are cut before this returns."""
        wanted = SandboxSpec.parse({"network": network}).network
        return self._seen(await self._session.create(f"{self._route}/network", wanted))

    async def reset(self, snapshot: str | None = None, *, disk_only: bool = False) -> SandboxStatus:
        """Discard its files and processes, and run again from a snapshot or as it started."""
        request = Reset.parse({"snapshot": snapshot, "disk_only": disk_only})
        return self._seen(await self._session.create(f"{self._route}/reset", request))

    async def snapshot(
        self, *, expires: float | str | None = None, labels: Mapping[str, str] | None = None
    ) -> Snapshot:
        """Store it as it is now, for jobs and sandboxes to start from."""
        request = TakeSnapshot.parse_given({"expires": expires, "labels": labels})
        return Snapshot.model_validate(await self._session.create(f"{self._route}/snapshot", request))

    async def fork(self, count: int = 1) -> list["AsyncSandbox"]:
        """Clone it with its processes. Children that find no room are frozen. Each is yours to destroy."""
        page = await self._session.create(f"{self._route}/fork", Fork.parse({"count": count}))
        return [
            AsyncSandbox(self._session, box.id, box.state)
            for box in SandboxPage.model_validate(page).sandboxes
        ]

    async def destroy(self) -> SandboxStatus:
        """End it for good. Snapshots that were taken of it stay."""
        return await self._request("DELETE")


async def queue_sandbox(session: ApiSession, fields: Mapping[str, Any]) -> AsyncSandbox:
    spec = await with_uploads(session, SandboxSpec, fields)
    return AsyncSandbox(session, (await session.create("/v1/sandboxes", spec))["id"])


async def wait_until_running(box: AsyncSandbox, on_waiting: Callable[[str], object] | None) -> None:
    if on_waiting:
        try:
            await box._request("POST", "/resume", deadline=0)
            return
        except (Pending, Unavailable) as why:
            on_waiting(str(why))
    await box.resume()


async def _could_not_start(box: AsyncSandbox) -> bool:
    status = await box._request("GET", deadline=0)
    return status.state == "lost" and status.worker is None


async def create_sandbox(
    session: ApiSession, fields: Mapping[str, Any], on_waiting: Callable[[str], object] | None
) -> AsyncSandbox:
    """Return when it runs. If the wait fails or is interrupted, no sandbox is left but one with a key."""
    box = await queue_sandbox(session, fields)
    try:
        await wait_until_running(box, on_waiting)
        return box
    except (Exception, KeyboardInterrupt, asyncio.CancelledError):
        with suppress(SandfleetError):
            if not fields.get("idempotency_key") or await _could_not_start(box):  # others may be using it
                await box._request("DELETE", deadline=0)
        raise


class Starting(Coroutine[Any, Any, AsyncSandbox]):
    """Await it for the sandbox, or enter it with `async with` to have that destroyed afterwards."""

    def __init__(self, start: Coroutine[Any, Any, AsyncSandbox]) -> None:
        self._start = start

    def __await__(self) -> Generator[Any, None, AsyncSandbox]:
        return self._start.__await__()

    def send(self, value: Any) -> Any:
        return self._start.send(value)

    def throw(self, *error: Any) -> Any:
        return self._start.throw(*error)

    def close(self) -> None:
        self._start.close()

    async def __aenter__(self) -> AsyncSandbox:
        self._sandbox = await self._start
        return self._sandbox

    async def __aexit__(self, *_: object) -> None:
        await self._sandbox.destroy()

"""Sandboxes in the asyncio SDK. Each method is documented on its twin in `_sandbox`."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Self, TypeVar

from . import desktop
from .models.processes import ExecResult, FileStatus, ProcessStatus
from .models.results import LogChunk
from .models.sandboxes import SandboxState, SandboxStatus, Snapshot
from .processes import ProcessCore
from .sandbox_core import SandboxCore
from .transfer.sandbox_files import Pathlike
from .transport.forward import Forward, OnError

T = TypeVar("T")


class AsyncProcess:
    """`Process` for asyncio."""

    def __init__(self, core: ProcessCore) -> None:
        self._core = core
        self.id = core.id

    def __repr__(self) -> str:
        return f"AsyncProcess({self.id!r})"

    async def status(self) -> ProcessStatus:
        return await self._core.status()

    async def wait(self, timeout: float | None = None) -> ExecResult:
        return await self._core.wait(timeout)

    async def kill(self) -> ProcessStatus:
        return await self._core.kill()

    async def signal(self, number: int) -> None:
        await self._core.signal(number)

    def logs(self, follow: bool = False, *, notices: bool = False) -> AsyncGenerator[LogChunk, None]:
        return self._core.logs(follow=follow, notices=notices)

    async def write(self, data: bytes | str) -> None:
        await self._core.write(data)

    async def close_input(self) -> None:
        await self._core.write(b"", close=True)

    async def resize(self, rows: int, cols: int) -> None:
        await self._core.resize(rows, cols)


class AsyncSandbox:
    """`Sandbox` for asyncio. Its `state` is the last that this handle saw; `status` asks the server."""

    def __init__(self, core: SandboxCore, status: SandboxStatus) -> None:
        self._core = core
        self.id = core.id
        self.state: SandboxState = status.state

    def __repr__(self) -> str:
        return f"AsyncSandbox({self.id!r})"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.destroy()

    def _saw(self, status: SandboxStatus) -> SandboxStatus:
        self.state = status.state
        return status

    async def _awake(self, call: Awaitable[T]) -> T:
        answer = await call
        self.state = "running"
        return answer

    async def status(self) -> SandboxStatus:
        return self._saw(await self._core.status())

    async def exec(
        self,
        command: str | Sequence[str],
        *,
        stdin: bytes | str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Pathlike | None = None,
        user: str | None = None,
        timeout: float | str | None = None,
        on_output: Callable[[LogChunk], object] | None = None,
    ) -> ExecResult:
        fields = {
            "command": command,
            "stdin": stdin,
            "env": env,
            "cwd": cwd,
            "user": user,
            "timeout": timeout,
        }
        return await self._awake(self._core.exec(fields, on_output))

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
        followed: bool = False,
    ) -> AsyncProcess:
        fields = {
            "command": command,
            "stdin": stdin,
            "env": env,
            "cwd": cwd,
            "user": user,
            "timeout": timeout,
        }
        spawning = self._core.spawn(
            {**fields, "interactive": interactive, "terminal": terminal}, followed=followed
        )
        return AsyncProcess(await self._awake(spawning))

    def process(self, id: str) -> AsyncProcess:
        return AsyncProcess(self._core.process(id))

    async def processes(self) -> list[ProcessStatus]:
        return await self._awake(self._core.processes())

    async def write(
        self, path: Pathlike, data: bytes | str, *, mode: int | None = None, user: str | None = None
    ) -> None:
        await self._awake(self._core.files.write(path, data, mode, user))

    async def read(self, path: Pathlike) -> bytes:
        return await self._awake(self._core.files.read(path))

    async def stat(self, path: Pathlike) -> FileStatus:
        return await self._awake(self._core.files.stat(path))

    async def upload(
        self, source: Pathlike, path: Pathlike | None = None, *, user: str | None = None
    ) -> None:
        await self._awake(self._core.files.upload(source, path, user))

    async def download(self, path: Pathlike, target: Pathlike, *, outside_links: bool = False) -> Path:
        return await self._awake(self._core.files.download(path, target, outside_links))

    def forward(
        self, port: int, local_port: int = 0, *, host: str = "127.0.0.1", on_error: OnError | None = None
    ) -> AbstractAsyncContextManager[Forward]:
        return self._core.forward(port, Forward(host, local_port), on_error)

    async def screenshot(self) -> bytes:
        return await self._awake(desktop.screenshot(self._core))

    async def click(self, x: int, y: int, *, button: str = "left", count: int = 1) -> None:
        await self._awake(desktop.click(self._core, x, y, button, count))

    async def type(self, text: str) -> None:
        await self._awake(desktop.type_text(self._core, text))

    async def press(self, keys: str) -> None:
        await self._awake(desktop.press(self._core, keys))

    async def freeze(self) -> SandboxStatus:
        return self._saw(await self._core.freeze())

    async def resume(self, *, disk_only: bool = False) -> SandboxStatus:
        return self._saw(await self._core.resume(disk_only=disk_only))

    async def extend(self, lifetime: float | str | None) -> SandboxStatus:
        return self._saw(await self._core.extend(lifetime))

    async def snapshot(self, *, expires: float | str | None = None) -> Snapshot:
        return await self._core.snapshot(expires)

    async def fork(self, count: int = 1) -> list["AsyncSandbox"]:
        return [AsyncSandbox(self._core.other(child.id), child) for child in await self._core.fork(count)]

    async def destroy(self) -> SandboxStatus:
        return self._saw(await self._core.destroy())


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

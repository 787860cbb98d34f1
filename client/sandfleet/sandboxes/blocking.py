"""Sandboxes in the blocking client."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from ..errors import InvalidRequest
from ..keywords import NetworkOption, Pathlike
from ..models.guest.processes import ExecResult, FileStatus, ProcessStatus
from ..models.sandboxes import MetricsSample, SandboxState, SandboxStatus, Snapshot
from ..transfer.sandbox_files import Chunks
from ..transport.connections import iter_sync, run_sync
from ..transport.forward import Forward, OnError
from .asynchronous import AsyncSandbox
from .cells import CodeCalls
from .files import FileCalls
from .previews import PreviewCalls
from .processes import OnOutput, Process


class Sandbox(CodeCalls, FileCalls, PreviewCalls):
    """A handle on a long-lived VM. Commands, files and ports resume it if it is frozen.

    With `service`, they act in that container of its Compose stack. Leaving a `with` block destroys it.
    """

    def __init__(self, sandbox: AsyncSandbox) -> None:
        self._async: AsyncSandbox = sandbox
        self.id = sandbox.id

    def __repr__(self) -> str:
        return f"Sandbox({self.id!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.destroy()

    @property
    def state(self) -> SandboxState:
        """Its state now. This asks the server each time."""
        return self.status().state

    def status(self) -> SandboxStatus:
        """The sandbox as it is now. Asking does not wake it."""
        return run_sync(self._async.status())

    def metrics(self) -> list[MetricsSample]:
        """Its use of CPU, memory and disk, every 5 s from the first call on. Asking does not wake it."""
        return run_sync(self._async.metrics())

    def exec(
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
        """Run a command to its end. A failure or a timeout is a result, and an interrupt kills it.

        The result holds the first 64 MiB of output. `on_output` is given all of it, as it comes.
        """
        options: dict[str, Any] = {"stdin": stdin, "env": env, "cwd": cwd, "user": user, "timeout": timeout}
        return run_sync(self._async.exec(command, on_output=on_output, service=service, **options))

    def spawn(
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
    ) -> Process:
        """Start a command in the background.

        `interactive` keeps its input open, as does a `terminal` of (rows, columns). While nobody follows
        its output, the latest 1 MiB is kept; with `followed` it waits for you instead, for that many
        seconds, or with True for ten minutes.
        """
        options: dict[str, Any] = {"stdin": stdin, "env": env, "cwd": cwd, "user": user, "timeout": timeout}
        options |= {"interactive": interactive, "terminal": terminal, "followed": followed}
        return Process(run_sync(self._async.spawn(command, service=service, **options)))

    def process(self, id: str) -> Process:
        """A handle on a process that any client started. This makes no request."""
        return Process(self._async.process(id))

    def processes(self) -> list[ProcessStatus]:
        """The processes that run and those that ended last, oldest first."""
        return run_sync(self._async.processes())

    def write(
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
        run_sync(self._async.write(path, data, mode=mode, user=user, xattrs=xattrs, service=service))

    def write_chunks(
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
        if not isinstance(chunks, Iterable):
            raise InvalidRequest(
                "chunks: must be an iterable of bytes; only `AsyncClient` takes an async one"
            )
        run_sync(self._async._files(service).write_chunks(path, chunks, mode, user, xattrs))

    def read_chunks(
        self, path: Pathlike, *, offset: int = 0, length: int | None = None, service: str | None = None
    ) -> Iterator[bytes]:
        """As `read`, in pieces as they arrive. An outage after the first is not retried."""
        return iter_sync(self._async.read_chunks(path, offset=offset, length=length, service=service))

    def read(
        self, path: Pathlike, *, offset: int = 0, length: int | None = None, service: str | None = None
    ) -> bytes:
        """A file, or at most `length` bytes of it from `offset` on. `download` streams a large one."""
        return run_sync(self._async.read(path, offset=offset, length=length, service=service))

    def stat(self, path: Pathlike, *, service: str | None = None) -> FileStatus:
        """What is at a path. Raises NotFound where nothing is."""
        return run_sync(self._async.stat(path, service=service))

    def upload(
        self,
        source: Pathlike,
        path: Pathlike | None = None,
        *,
        user: str | None = None,
        service: str | None = None,
    ) -> None:
        """Copy a local file, or a folder's content, to `path`. A file sent to a folder goes inside it."""
        run_sync(self._async.upload(source, path, user=user, service=service))

    def download(
        self, path: Pathlike, target: Pathlike, *, outside_links: bool = False, service: str | None = None
    ) -> Path:
        """Copy a file, or a folder's content, to the local `target`, and return where it is.

        Links and entries that cannot be written are treated as by `Job.download`.
        """
        return run_sync(self._async.download(path, target, outside_links=outside_links, service=service))

    @contextmanager
    def forward(
        self,
        port: int,
        local_port: int = 0,
        *,
        host: str = "127.0.0.1",
        on_error: OnError | None = None,
        service: str | None = None,
    ) -> Iterator[Forward]:
        """Within the block, connections to a local port lead to `port` on the guest's loopback.

        Whoever can reach `host` needs no token. `on_error` gets the error of each failed connection.
        """
        from anyio.from_thread import start_blocking_portal  # slow to load, and rarely needed

        forwarding = self._async.forward(port, local_port, host=host, on_error=on_error, service=service)
        with start_blocking_portal() as portal, portal.wrap_async_context_manager(forwarding) as local:
            yield local

    def screenshot(self) -> bytes:
        """The screen of the `desktop` template, as PNG."""
        return run_sync(self._async.screenshot())

    def click(self, x: int, y: int, *, button: str = "left", count: int = 1) -> None:
        """Click at a pixel. `button` is left, middle, right, wheel-up or wheel-down."""
        run_sync(self._async.click(x, y, button=button, count=count))

    def type(self, text: str) -> None:
        """Type into the window that has the focus."""
        run_sync(self._async.type(text))

    def press(self, keys: str) -> None:
        """Press a key or a combination by its X11 names, such as `Return` or `ctrl+l`."""
        run_sync(self._async.press(keys))

    def freeze(self) -> SandboxStatus:
        """Save it with its processes and end its VM. Returns when the snapshot is durable."""
        return run_sync(self._async.freeze())

    def pause(self, *, disk_only: bool = False) -> SandboxStatus:
        """Freeze it, and stop its lifetime. Until `resume`, any use of it raises Conflict.

        With `disk_only`, that `resume` boots its files afresh.
        """
        return run_sync(self._async.pause(disk_only=disk_only))

    def resume(self, *, disk_only: bool = False, lifetime: float | str | None = None) -> SandboxStatus:
        """Wait until it runs. `disk_only` boots its files afresh, where its memory cannot resume.

        A paused sandbox begins a new `lifetime`, by default the one that it was made with.
        """
        return run_sync(self._async.resume(disk_only=disk_only, lifetime=lifetime))

    def extend(self, lifetime: float | str | None) -> SandboxStatus:
        """Set the end of its life, counted from now. With None it is kept for as long as it is in use."""
        return run_sync(self._async.extend(lifetime))

    def set_network(self, network: NetworkOption | None) -> SandboxStatus:
        """Replace what it may reach, written like the field `network`. None takes all access away.

        Connections that are no longer allowed are cut before this returns. A frozen sandbox stays frozen.
        Raises Forbidden for a network that it could not be created with, or that needs an approval first.
        """
        return run_sync(self._async.set_network(network))

    def reset(self, snapshot: str | None = None, *, disk_only: bool = False) -> SandboxStatus:
        """Discard its files and processes, and run again from the snapshot with that id, or as it started.

        It keeps its id, its lifetime and its volumes, and gains no network access. Returns when it runs.
        """
        return run_sync(self._async.reset(snapshot, disk_only=disk_only))

    def snapshot(
        self, *, expires: float | str | None = None, labels: Mapping[str, str] | None = None
    ) -> Snapshot:
        """Store it as it is now, for jobs and sandboxes to start from."""
        return run_sync(self._async.snapshot(expires=expires, labels=labels))

    def fork(self, count: int = 1) -> list["Sandbox"]:
        """Clone it with its processes. Children that find no room are frozen. Each is yours to destroy."""
        return [Sandbox(child) for child in run_sync(self._async.fork(count))]

    def destroy(self) -> SandboxStatus:
        """End it for good. Snapshots that were taken of it stay."""
        return run_sync(self._async.destroy())

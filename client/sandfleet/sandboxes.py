"""Sandboxes and their processes in the blocking SDK."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from . import desktop
from .models.processes import ExecResult, FileStatus, ProcessStatus
from .models.results import LogChunk
from .models.sandboxes import SandboxState, SandboxStatus, Snapshot
from .processes import ProcessCore
from .sandbox_core import SandboxCore
from .transfer.sandbox_files import Pathlike
from .transport.connections import iter_sync, run_sync
from .transport.forward import Forward, OnError


class Process:
    """A handle on a process in a sandbox. It goes on through freezes, moves and server restarts."""

    def __init__(self, core: ProcessCore) -> None:
        self._core = core
        self.id = core.id

    def __repr__(self) -> str:
        return f"Process({self.id!r})"

    def status(self) -> ProcessStatus:
        """Whether it runs, or how it ended."""
        return run_sync(self._core.status())

    def wait(self, timeout: float | None = None) -> ExecResult:
        """Wait for the end, collecting its output. `timeout` raises, and the process goes on."""
        return run_sync(self._core.wait(timeout))

    def kill(self) -> ProcessStatus:
        """Kill it with all that it started, and wait until it is gone."""
        return run_sync(self._core.kill())

    def signal(self, number: int) -> None:
        """Send a signal to its process group."""
        run_sync(self._core.signal(number))

    def logs(self, follow: bool = False, *, notices: bool = False) -> Generator[LogChunk, None, None]:
        """The output that is kept. `follow` goes on to its end, and `notices` marks what was dropped."""
        return iter_sync(self._core.logs(follow=follow, notices=notices))

    def write(self, data: bytes | str) -> None:
        """Add to the input of a process that is `interactive` or has a terminal."""
        run_sync(self._core.write(data))

    def close_input(self) -> None:
        """End its input."""
        run_sync(self._core.write(b"", close=True))

    def resize(self, rows: int, cols: int) -> None:
        """Set the size of its terminal."""
        run_sync(self._core.resize(rows, cols))


class Sandbox:
    """A handle on a long-lived VM. Commands, files and ports resume it if it is frozen.

    Leaving a `with` block destroys it.
    """

    def __init__(self, core: SandboxCore) -> None:
        self._core = core
        self.id = core.id

    def __repr__(self) -> str:
        return f"Sandbox({self.id!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.destroy()

    @property
    def state(self) -> SandboxState:
        """Asks the server each time."""
        return self.status().state

    def status(self) -> SandboxStatus:
        """The sandbox as it is now. Asking does not wake it."""
        return run_sync(self._core.status())

    def exec(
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
        """Run a command to its end. A failure or a timeout is a result, and an interrupt kills it.

        The result holds the first 64 MiB of output. `on_output` is given all of it, as it comes.
        """
        fields = {
            "command": command,
            "stdin": stdin,
            "env": env,
            "cwd": cwd,
            "user": user,
            "timeout": timeout,
        }
        return run_sync(self._core.exec(fields, on_output))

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
        followed: bool = False,
    ) -> Process:
        """Start a command in the background.

        `interactive` keeps its input open, as does a `terminal` of (rows, columns). While nobody follows
        its output, the latest 1 MiB is kept; with `followed` it waits up to ten minutes for you instead.
        """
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
        return Process(run_sync(spawning))

    def process(self, id: str) -> Process:
        """A handle on a process that any client started. This makes no request."""
        return Process(self._core.process(id))

    def processes(self) -> list[ProcessStatus]:
        """Those that run and those that ended last, oldest first."""
        return run_sync(self._core.processes())

    def write(
        self, path: Pathlike, data: bytes | str, *, mode: int | None = None, user: str | None = None
    ) -> None:
        """Replace a file in one step, making its folders."""
        run_sync(self._core.files.write(path, data, mode, user))

    def read(self, path: Pathlike) -> bytes:
        """A whole file. `download` streams a large one."""
        return run_sync(self._core.files.read(path))

    def stat(self, path: Pathlike) -> FileStatus:
        """What is at a path. Raises NotFound where nothing is."""
        return run_sync(self._core.files.stat(path))

    def upload(self, source: Pathlike, path: Pathlike | None = None, *, user: str | None = None) -> None:
        """Copy a local file, or a folder's content, to `path`. A file sent to a folder goes inside it."""
        run_sync(self._core.files.upload(source, path, user))

    def download(self, path: Pathlike, target: Pathlike, *, outside_links: bool = False) -> Path:
        """Copy a file, or a folder's content, to the local `target`, and return where it is.

        Links and entries that cannot be written are treated as by `Job.download`.
        """
        return run_sync(self._core.files.download(path, target, outside_links))

    @contextmanager
    def forward(
        self, port: int, local_port: int = 0, *, host: str = "127.0.0.1", on_error: OnError | None = None
    ) -> Iterator[Forward]:
        """Within the block, connections to a local port lead to `port` on the guest's loopback.

        Whoever can reach `host` needs no token. `on_error` hears why a connection failed.
        """
        from anyio.from_thread import start_blocking_portal  # slow to load, and rarely needed

        forwarding = self._core.forward(port, Forward(host, local_port), on_error)
        with start_blocking_portal() as portal, portal.wrap_async_context_manager(forwarding) as local:
            yield local

    def screenshot(self) -> bytes:
        """The desktop's screen, as PNG."""
        return run_sync(desktop.screenshot(self._core))

    def click(self, x: int, y: int, *, button: str = "left", count: int = 1) -> None:
        """`button` is left, middle, right, wheel-up or wheel-down."""
        run_sync(desktop.click(self._core, x, y, button, count))

    def type(self, text: str) -> None:
        """Type into the window that has the focus."""
        run_sync(desktop.type_text(self._core, text))

    def press(self, keys: str) -> None:
        """Press a key or a combination by its X11 names, such as `Return` or `ctrl+l`."""
        run_sync(desktop.press(self._core, keys))

    def freeze(self) -> SandboxStatus:
        """Save it with its processes and end its VM. Returns when the snapshot is durable."""
        return run_sync(self._core.freeze())

    def resume(self, *, disk_only: bool = False) -> SandboxStatus:
        """Wait until it runs. `disk_only` boots its files afresh, where its memory cannot resume."""
        return run_sync(self._core.resume(disk_only=disk_only))

    def extend(self, lifetime: float | str | None) -> SandboxStatus:
        """Set the end of its life, counted from now. With None it is kept for as long as it is in use."""
        return run_sync(self._core.extend(lifetime))

    def snapshot(self, *, expires: float | str | None = None) -> Snapshot:
        """Store it as it is now, for jobs and sandboxes to start from."""
        return run_sync(self._core.snapshot(expires))

    def fork(self, count: int = 1) -> list["Sandbox"]:
        """Clone it with its processes. Children that find no room are frozen. Each is yours to destroy."""
        return [Sandbox(self._core.other(child.id)) for child in run_sync(self._core.fork(count))]

    def destroy(self) -> SandboxStatus:
        """End it for good. Snapshots that were taken of it stay."""
        return run_sync(self._core.destroy())

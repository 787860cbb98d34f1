"""Programs that run in a VM's folder, and the way to find them again after a crash."""

import asyncio
import contextlib
import ctypes
import os
import select
import signal
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from sandfleet_workers.guest.errors import printable
from sandfleet_workers.vm.driver import VmFault
from sandfleet_workers.vm.shield import to_the_end

_MARK = "SANDFLEET_VM"
_PR_SET_THP_DISABLE = 41
_KEPT_ERRORS = 2000


class Child:
    """The folder is the record of the process: it exists first, and its random name marks the process."""

    def __init__(self, argv: Sequence[str], folder: Path, fds: Sequence[int] = ()) -> None:
        _disable_huge_pages()
        self.name = os.path.basename(argv[0])
        self.exited = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._errors = b""
        # Its own process group keeps a terminal's Ctrl-C away. Its own session would also give it a
        # scheduling group of its own, in which a low priority means nothing.
        self._process = subprocess.Popen(
            argv,
            cwd=folder,
            env={_MARK: folder.name},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=fds,
            process_group=0,
        )
        self.pid = self._process.pid
        assert self._process.stderr
        self._stderr = self._process.stderr
        try:
            self._pidfd = os.pidfd_open(self.pid)
        except OSError:
            with self._process:
                self._process.kill()
            raise
        os.set_blocking(self._stderr.fileno(), False)
        self._loop.add_reader(self._stderr, self._read_errors)
        self._loop.add_reader(self._pidfd, self._reap)

    @property
    def code(self) -> int | None:
        return self._process.returncode

    @property
    def errors(self) -> str:
        """Its last lines on standard error."""
        return printable("; ".join(self._errors.decode(errors="replace").splitlines()[-3:]))

    def describe_end(self) -> str:
        code = self.code or 0
        how = f"exited with status {code}"
        if code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return f"{self.name} {how}: {self.errors}" if self.errors else f"{self.name} {how}"

    async def kill(self) -> None:
        if not self.exited.is_set():
            signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)
            # Dying takes CPU time too, which a process of idle priority might not get for long.
            with contextlib.suppress(OSError):
                for thread in os.listdir(f"/proc/{self.pid}/task"):
                    os.sched_setscheduler(int(thread), os.SCHED_OTHER, os.sched_param(0))
            await to_the_end(self.exited.wait())

    def _read_errors(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._stderr.fileno(), 65536)
            self._errors = (self._errors + data)[-_KEPT_ERRORS:]
            if not data:
                self._loop.remove_reader(self._stderr)

    def _reap(self) -> None:
        self._process.wait()
        self._read_errors()
        self._loop.remove_reader(self._stderr)
        self._loop.remove_reader(self._pidfd)
        self._stderr.close()
        os.close(self._pidfd)
        self.exited.set()


async def run_tool(argv: Sequence[str], folder: Path) -> None:
    child = Child(argv, folder)
    try:
        await child.exited.wait()
    finally:
        await child.kill()
    if child.code:
        raise VmFault(child.describe_end())


def end_strays(folders: Sequence[Path], timeout: float) -> int:
    """Kill the processes that were started in these folders, and return how many there were. Blocks."""
    marks = {_identity(folder): os.fsencode(f"{_MARK}={folder.name}") for folder in folders}
    with contextlib.ExitStack() as stack:
        killed = []
        for pid in filter(str.isdecimal, os.listdir("/proc") if marks else ()):
            with contextlib.suppress(OSError):  # it has ended, or is another user's
                if _identity(f"/proc/{pid}/cwd") not in marks:
                    continue
                # Pinned before it is checked, so the signal cannot reach an heir of the number.
                pidfd = os.pidfd_open(int(pid))
                stack.callback(os.close, pidfd)
                environment = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
                if marks.get(_identity(f"/proc/{pid}/cwd")) in environment:
                    signal.pidfd_send_signal(pidfd, signal.SIGKILL)
                    killed.append(pidfd)
        for pidfd in killed:
            exit_of = select.poll()
            exit_of.register(pidfd, select.POLLIN)
            exit_of.poll(timeout * 1000)
        return len(killed)


def _identity(folder: Path | str) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino


@cache
def _disable_huge_pages() -> None:
    """Huge pages would round a clone's few private pages up by megabytes. Children inherit the setting."""
    ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))

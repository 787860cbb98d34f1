"""Programs that run in a VM's folder, and the way to find them again after a crash."""

import asyncio
import contextlib
import ctypes
import os
import select
import signal
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from sandfleet_store.runtime.aio import in_thread, uncancellable
from sandfleet_workers.guest.errors import printable
from sandfleet_workers.jail import cgroups, seccomp
from sandfleet_workers.jail.jail import Jail, JailedProcess, JailSpec, name_of
from sandfleet_workers.jail.jail_limits import vmm_limits
from sandfleet_workers.jail.spawner_main import OWN_FOLDER
from sandfleet_workers.vm.driver import VmFault, VmSpec
from sandfleet_workers.vm.process.tail import Tail

_MARK = "SANDFLEET_VM"
_PR_SET_THP_DISABLE = 41
_KEPT_ERRORS = 2000

_Process = subprocess.Popen[bytes] | JailedProcess
_redirecting = ThreadPoolExecutor(1, "redirecting", seccomp.redirect_this_thread)


class JailedStart(NamedTuple):
    jail: Jail
    spec: JailSpec

    @classmethod
    def of(cls, vm: VmSpec, *writable: str, kvm: bool = False, opened_read_only: str | None = None) -> Self:
        """For a program that works in a VM's folder and network."""
        limits = vmm_limits(vm.folder, vm.shape.cpus, vm.shape.memory, vm.shape.disk)
        devices, network = ["/dev/kvm"] if kvm else [], vm.network.namespace if vm.network else None
        return cls(vm.jail, JailSpec(vm.folder, limits, writable, devices, network, opened_read_only))


class ChildProcess:
    """Its folder is made first, and the folder's random name marks it, so `kill_leftovers` can find it."""

    def __init__(self, name: str, process: _Process, stderr: int) -> None:
        self.name = name
        self.pid = process.pid
        self.user = process.user if isinstance(process, JailedProcess) else os.geteuid()
        self.code: int | None = None
        self.exited = asyncio.Event()
        self._process = process
        self._loop = asyncio.get_running_loop()
        self._pidfd = os.pidfd_open(self.pid)
        self.stderr = Tail(stderr, _KEPT_ERRORS)
        self._loop.add_reader(self._pidfd, self._reap)

    @classmethod
    async def start(
        cls,
        argv: Sequence[str],
        folder: Path,
        fds: Sequence[int] = (),
        jailed: JailedStart | None = None,
        *,
        with_output: bool = False,
    ) -> Self:
        """`with_output` keeps its standard output too, as if it were standard error."""
        _disable_huge_pages()
        started: list[_Process] = []
        stderr, theirs = os.pipe()
        outputs = dict.fromkeys((1, 2) if with_output else (2,), theirs)
        try:
            await in_thread(lambda: started.append(_start(argv, folder, fds, outputs, jailed)))
            return cls(os.path.basename(argv[0]), started[0], stderr)
        except BaseException:
            os.close(stderr)
            for process in started:
                os.kill(process.pid, signal.SIGKILL)
                await in_thread(_reap_killed, process)
            raise
        finally:
            os.close(theirs)

    def allow_write(self, file: Path) -> None:
        """Let it write a file in its folder. In a jail it can make none. Blocks."""
        if isinstance(self._process, JailedProcess):
            self._process.allow_write(file)

    @property
    def errors(self) -> str:
        """Its last lines on standard error."""
        return printable("; ".join(self.stderr.text.splitlines()[-3:]))

    def describe_end(self) -> str:
        code = self.code or 0
        how = f"exited with status {code}"
        if code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return f"{self.name} {how}: {self.errors}" if self.errors else f"{self.name} {how}"

    def send_signal(self, number: int) -> None:
        if self.code is None:
            signal.pidfd_send_signal(self._pidfd, number)

    async def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        if not self.exited.is_set():
            await uncancellable(self.exited.wait())

    def _reap(self) -> None:
        self.code = _wait(self._process)
        self.stderr.close()
        self._loop.remove_reader(self._pidfd)
        os.close(self._pidfd)
        if isinstance(self._process, JailedProcess):
            released = self._loop.run_in_executor(None, self._process.release)
            released.add_done_callback(lambda _: self.exited.set())
        else:
            self.exited.set()


def _start(
    argv: Sequence[str], folder: Path, fds: Sequence[int], outputs: dict[int, int], jailed: JailedStart | None
) -> _Process:
    env = {_MARK: folder.name, "G_SLICE": "always-malloc"}  # the slabs of an older GLib waste memory in QEMU
    if jailed and jailed.jail.usable:
        return jailed.jail.start(argv, jailed.spec, env, outputs | {fd: fd for fd in fds})
    shared = jailed.spec.opened_read_only if jailed else None

    def start() -> _Process:
        # Its own process group keeps a terminal's Ctrl-C away. Its own session would also give it a
        # scheduling group of its own, in which a low priority means nothing.
        with open(folder / (shared or os.devnull), "rb") as stdin:
            return subprocess.Popen(
                argv,
                cwd=folder,
                env=env,
                stdin=stdin,
                stdout=outputs.get(1, subprocess.DEVNULL),
                stderr=outputs[2],
                pass_fds=fds,
                process_group=0,
            )

    return _redirecting.submit(start).result() if shared else start()


def _wait(process: _Process) -> int:
    if isinstance(process, JailedProcess):
        return os.waitstatus_to_exitcode(os.waitpid(process.pid, 0)[1])
    return process.wait()


def _reap_killed(process: _Process) -> None:
    _wait(process)
    if isinstance(process, JailedProcess):
        process.release()


async def run_tool(argv: Sequence[str], folder: Path, jailed: JailedStart | None = None) -> None:
    child = await ChildProcess.start(argv, folder, jailed=jailed)
    try:
        await child.exited.wait()
    finally:
        await child.kill()
    if child.code:
        raise VmFault(child.describe_end())


def kill_leftovers(folders: Sequence[Path], timeout: float) -> int:
    """Kill what was started in these folders, remove its cgroups, and count the processes. Blocks."""
    marks = {_identity(folder): os.fsencode(f"{_MARK}={folder.name}") for folder in folders}
    names = {os.fsencode(name_of(folder)): _identity(folder) for folder in folders}

    def is_leftover(process: Path) -> bool:
        if mark := marks.get(_identity(process / "cwd")):
            return mark in (process / "environ").read_bytes().split(b"\0")
        # Firecracker's jailer leaves it no variables, and another root.
        named = names.keys() & (process / "cmdline").read_bytes().split(b"\0")
        return any(_identity(process / "cwd" / OWN_FOLDER) == names[name] for name in named)

    with contextlib.ExitStack() as stack:
        killed = []
        for pid in filter(str.isdecimal, os.listdir("/proc") if marks else ()):
            with contextlib.suppress(OSError):  # it has ended, or is another user's
                if not is_leftover(Path("/proc", pid)):
                    continue
                # Pinned before it is checked, so the signal cannot reach a new process with that pid.
                pidfd = os.pidfd_open(int(pid))
                stack.callback(os.close, pidfd)
                if is_leftover(Path("/proc", pid)):
                    signal.pidfd_send_signal(pidfd, signal.SIGKILL)
                    killed.append(pidfd)
        for pidfd in killed:
            exit_of = select.poll()
            exit_of.register(pidfd, select.POLLIN)
            exit_of.poll(timeout * 1000)
        for folder in folders:
            cgroups.remove_recorded(folder)
        return len(killed)


def _identity(folder: Path | str) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino


@cache
def _disable_huge_pages() -> None:
    """Huge pages would round a clone's few private pages up by megabytes. Children inherit the setting."""
    ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))

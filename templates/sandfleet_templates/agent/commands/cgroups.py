"""A cgroup for each command: its process limit, the means to kill its whole tree, and why it failed."""

import contextlib
import itertools
import os

from ..system import kernel

_MOUNT = "/sys/fs/cgroup"
_RESERVE = 12 << 20  # memory kept from commands, for the agent's buffers and the kernel
_MAX_SPARES = 64
_UNUSED = (
    ("pids.current", b"0"),
    ("pids.events", b"max 0"),
    ("memory.events", b"oom_kill 0"),
    ("memory.max", b"max"),
    ("cgroup.stat", b"nr_descendants 0"),
)


class CommandCgroups:
    """Works through descriptors, which no mount or unmount in the image can take away."""

    def __init__(self) -> None:
        # Without favordynmods, each move of a process waits for an RCU grace period.
        kernel.mount("cgroup2", _MOUNT, "cgroup2", options="favordynmods")
        # All commands together weigh as much as the agent, so no fork bomb starves it of CPU.
        kernel.write(f"{_MOUNT}/cgroup.subtree_control", b"+cpu +memory +pids")
        os.mkdir(f"{_MOUNT}/commands")
        kernel.write(f"{_MOUNT}/commands/cgroup.subtree_control", b"+memory +pids")
        # Were memory to run out as a whole, the agent's code would be evicted long before any OOM kill.
        kernel.write(f"{_MOUNT}/commands/memory.max", b"%d" % (_available_memory() - _RESERVE))
        self.folder = os.open(f"{_MOUNT}/commands", os.O_RDONLY)
        self._home = os.open(f"{_MOUNT}/cgroup.procs", os.O_WRONLY)
        self._names = map(str, itertools.count())
        self._spares: list[str] = []
        self._used: dict[int, str] = {}
        self._ended: set[int] = set()

    def enter(self, command: int, pids: int) -> None:
        """Move the agent into a new cgroup, since posix_spawn cannot place a child anywhere else."""
        self._used[command] = self._spares.pop() if self._spares else self._make()
        self._write(command, "pids.max", b"%d" % (pids + 1))
        self._write(command, "cgroup.procs", b"0")

    def enter_beneath(self, command: int, parent: str) -> None:
        """Likewise in a container's cgroup. One that has processes cannot give its children limits."""
        names, taken = (f"{parent}/sandfleet-{each}" for each in itertools.count()), set(self._used.values())
        self._used[command] = name = next(name for name in names if name not in taken)
        if not os.access(name, os.F_OK, dir_fd=self.folder):
            os.mkdir(name, dir_fd=self.folder)
        self._write(command, "cgroup.procs", b"0")

    def leave(self, command: int, pids: int) -> None:
        os.write(self._home, b"0")
        if "/" not in self._used[command]:
            self._write(command, "pids.max", b"%d" % pids)

    def keep_to_spare_memory(self, command: int) -> None:
        """Then only its own processes are killed when it runs out, though its files stay a while."""
        self._write(command, "memory.max", b"%d" % max(_available_memory() - 2 * _RESERVE, 0))

    def kill(self, command: int) -> None:
        with contextlib.suppress(KeyError, OSError):
            self._write(command, "cgroup.kill", b"1")

    def is_empty(self, command: int) -> bool:
        return not self.count(command, "cgroup.events", b"populated")

    def count(self, command: int, file: str, name: bytes) -> int:
        try:
            return kernel.counter(kernel.read(f"{self._used[command]}/{file}", self.folder), name)
        except (KeyError, OSError):
            return 0

    def release(self, command: int) -> None:
        """Let `tidy` take back the command's cgroup once its last process has gone."""
        if command in self._used:
            self._ended.add(command)

    def tidy(self) -> None:
        """Recycle empty cgroups and make a spare. Both are slow, so call this when no command waits."""
        for command in list(self._ended):
            with contextlib.suppress(OSError):
                if self.is_empty(command):
                    self._recycle(command)
        if not self._spares:
            with contextlib.suppress(OSError):
                self._spares.append(self._make())

    def _recycle(self, command: int) -> None:
        """Prefer to use a cgroup again: a removed one stays in memory while its files are cached."""
        name = self._used[command]
        if "/" in name:
            pass  # it stays for the container's next command, and Docker removes it
        elif len(self._spares) < _MAX_SPARES and self._is_unused(command):
            self._spares.append(name)
        else:
            with contextlib.suppress(FileNotFoundError):
                for path, *_ in os.fwalk(name, topdown=False, dir_fd=self.folder):
                    os.rmdir(path, dir_fd=self.folder)
        self._ended.remove(command)
        del self._used[command]

    def _is_unused(self, command: int) -> bool:
        try:
            return all(
                line in kernel.read(f"{self._used[command]}/{file}", self.folder).splitlines()
                for file, line in _UNUSED
            )
        except OSError:
            return False

    def _make(self) -> str:
        name = next(self._names)
        os.mkdir(name, dir_fd=self.folder)
        return name

    def _write(self, command: int, file: str, value: bytes) -> None:
        kernel.write(f"{self._used[command]}/{file}", value, self.folder)


def _available_memory() -> int:
    return kernel.counter(kernel.read("/proc/meminfo"), b"MemAvailable:") * 1024

"""A cgroup for each jailed program, beneath the worker's own, in version 2 or 1. All of this blocks."""

import contextlib
import errno
import os
import re
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

CONTROLLERS = ("cpu", "memory", "pids")
BACKGROUND = 0.02
"""The factor for the weight of a VM whose work nobody waits for."""

_GROUP = re.compile(r"sandfleet-vm-[0-9a-f]{16}")
_LEAF = "sandfleet-worker"
_RECORD = "cgroups"
_PERIOD = 100_000  # microseconds
_TRIES = 100


@dataclass(frozen=True)
class JailLimits:
    cpus: float
    memory: int  # bytes
    tasks: int
    file_size: int  # bytes


@dataclass(frozen=True)
class ProcessCgroups:
    """The cgroups of one process."""

    version: int
    folders: Mapping[str, Path]  # by controller

    @classmethod
    def of(cls, process: int | str) -> Self:
        mounts = os.fsdecode(Path("/proc/self/mountinfo").read_bytes())
        return cls.parse(Path(f"/proc/{process}/cgroup").read_text(), mounts)

    @classmethod
    def parse(cls, membership: str, mounts: str) -> Self:
        paths: dict[str, Path] = {}  # by controller, and by "" for version 2
        for _, names, path in (line.split(":", 2) for line in membership.splitlines()):
            paths |= dict.fromkeys(names.split(","), Path(path))
        found = {}
        for line in mounts.splitlines():
            before, _, after = line.partition(" - ")
            (root, point), (kind, *_, options) = before.split(" ")[3:5], after.split(" ")
            for name in {"cgroup": options.split(","), "cgroup2": [""]}.get(kind, ()):
                if name in paths and paths[name].is_relative_to(root):
                    found[name] = point / paths[name].relative_to(root)
        if all(name in found for name in CONTROLLERS):
            return cls(1, {name: found[name] for name in CONTROLLERS})
        if "" in found:
            return cls(2, dict.fromkeys(CONTROLLERS, found[""]))
        raise OSError(errno.ENOENT, "no cgroup file system is mounted for cpu, memory and pids")

    @property
    def distinct(self) -> list[Path]:
        return list(dict.fromkeys(self.folders.values()))

    def as_parent(self) -> "ProcessCgroups":
        """In version 2 a cgroup cannot both hold processes and limit children, so those move to a leaf."""
        if self.version == 1:
            return self
        (own,) = self.distinct
        own = own.parent if own.name == _LEAF else own
        if lacking := set(CONTROLLERS) - set((own / "cgroup.controllers").read_text().split()):
            raise OSError(errno.ENOTSUP, f"{own} lacks the controllers {', '.join(sorted(lacking))}")
        for tries_left in reversed(range(_TRIES)):
            try:
                (own / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in CONTROLLERS))
                break
            except OSError as error:
                if error.errno != errno.EBUSY or not tries_left:
                    raise
            (own / _LEAF).mkdir(exist_ok=True)
            for pid in (own / "cgroup.procs").read_text().split():
                with contextlib.suppress(ProcessLookupError):
                    (own / _LEAF / "cgroup.procs").write_text(pid)
        return ProcessCgroups(2, dict.fromkeys(CONTROLLERS, own))

    def make_child(self, limits: JailLimits, record_in: Path | None) -> "ProcessCgroups":
        name = f"sandfleet-vm-{secrets.token_hex(8)}"
        child = ProcessCgroups(self.version, {key: folder / name for key, folder in self.folders.items()})
        if record_in:
            with open(record_in / _RECORD, "a") as record:
                record.writelines(f"{folder}\n" for folder in child.distinct)
        try:
            for folder in child.distinct:
                folder.mkdir()
            child._limit(limits)
        except OSError:
            child.remove()
            raise
        return child

    def remove(self) -> None:
        _remove(self.distinct)

    def _limit(self, limits: JailLimits) -> None:
        cpu, memory, pids = (self.folders[name] for name in CONTROLLERS)
        quota, weight = round(limits.cpus * _PERIOD), max(int(limits.cpus), 1)
        (pids / "pids.max").write_text(str(limits.tasks))
        if self.version == 2:
            (memory / "memory.max").write_text(str(limits.memory))
            (cpu / "cpu.max").write_text(f"{quota} {_PERIOD}")
            (cpu / "cpu.weight").write_text(str(min(100 * weight, 10_000)))
            return
        (memory / "memory.limit_in_bytes").write_text(str(limits.memory))
        (cpu / "cpu.shares").write_text(str(1024 * weight))
        try:
            (cpu / "cpu.cfs_quota_us").write_text(str(quota))
        except OSError as error:
            if error.errno != errno.EINVAL:  # that one means that the worker's own limit is tighter
                raise


def scale_weight(pid: int, factor: float) -> Callable[[], None]:
    """A thread's own priority counts only within its cgroup. This sets that of a jailed program's cgroup.

    Returns a function that undoes it.
    """
    with contextlib.suppress(OSError):
        found = ProcessCgroups.of(pid)
        if _GROUP.fullmatch((folder := found.folders["cpu"]).name):
            file = folder / ("cpu.weight" if found.version == 2 else "cpu.shares")
            _set_weight(file, round((before := int(file.read_text())) * factor))
            return partial(_set_weight, file, before)
    return lambda: None


def _set_weight(file: Path, weight: int) -> None:
    with contextlib.suppress(OSError):  # the program has ended
        file.write_text(str(weight))


def remove_recorded(folder: Path) -> None:
    """Remove the cgroups of a VM whose worker was killed. Its processes must have ended."""
    with contextlib.suppress(OSError, ValueError):
        paths = map(Path, (folder / _RECORD).read_text().splitlines())
        _remove(path for path in paths if _GROUP.fullmatch(path.name))


def _remove(folders: Iterable[Path]) -> None:
    for folder in folders:
        for _ in range(_TRIES):
            try:
                folder.rmdir()
            except OSError as error:
                if error.errno == errno.EBUSY:  # its last thread has not quite exited
                    time.sleep(0.01)
                    continue
            break

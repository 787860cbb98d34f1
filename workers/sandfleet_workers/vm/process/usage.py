"""What the host's kernel knows of a VMM's process, and of the disk beneath it."""

import contextlib
import errno
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from sandfleet_workers.vm.driver import Vm

_FULL_BELOW = 4 << 20
_HEADROOM = 64 << 20  # left free, since a full disk stops every guest that writes
_PAGE = os.sysconf("SC_PAGE_SIZE")
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


@dataclass(frozen=True)
class VmUsage:
    cpu_seconds: float = 0.0
    memory_bytes: int = 0  # private: pages that a clone still shares with its base do not count
    peak_memory_bytes: int = 0  # the highest of the readings
    disk_read_bytes: int = 0  # on the host, for all drives: what the guest has in its cache does not count
    disk_written_bytes: int = 0
    disk_used_bytes: int = 0  # what its writable disk takes on the host


class UsageMeter:
    def __init__(self, vm: Vm, folder: Path) -> None:
        self._vm, self._folder, self._proc = vm, folder, Path(f"/proc/{vm.pid}")
        self._last = VmUsage()
        self._cpu_at_last_chance = 0.0
        self._stopped = False

    def stop(self) -> None:
        """Take a last reading of the disk, and none of the process, whose number may pass to another."""
        with contextlib.suppress(OSError):
            self._read_disk()
        self._stopped = True

    def usage(self) -> VmUsage:
        for read in () if self._stopped else (self._read_process, self._read_traffic, self._read_disk):
            with contextlib.suppress(OSError, ValueError):  # it has just ended
                read()
        return self._last

    def _read_process(self) -> None:
        fields = _stat(self._proc)
        memory = 1024 * sum(_counters(self._proc / "status", b"RssAnon:", b"VmSwap:"))
        self._last = replace(
            self._last,
            cpu_seconds=(int(fields[11]) + int(fields[12])) / _TICKS_PER_SECOND,
            memory_bytes=memory,
            peak_memory_bytes=max(memory, self._last.peak_memory_bytes),
        )

    def _read_traffic(self) -> None:
        # A driver may only estimate them, and they must never fall.
        last = self._last.disk_read_bytes, self._last.disk_written_bytes
        read, written = map(max, self._vm.disk_traffic(), last)
        self._last = replace(self._last, disk_read_bytes=read, disk_written_bytes=written)

    def _read_disk(self) -> None:
        paths = (self._folder / name for name in self._vm.disk_files)
        used = sum(path.stat().st_blocks * 512 for path in paths if path.exists())  # a lazy layer is no file
        self._last = replace(self._last, disk_used_bytes=used)

    def chance(self, seconds: float) -> float:
        """Estimate for how much of the last `seconds` the guest could have run.

        All of it, if the VMM sleeps of its own will. If it waits for a CPU or the disk, or has been
        stopped by a signal, only the CPU time that it got.
        """
        before, self._cpu_at_last_chance = self._cpu_at_last_chance, self.usage().cpu_seconds
        try:
            asleep = all(_stat(thread)[0] == b"S" for thread in (self._proc / "task").iterdir())
        except OSError:
            asleep = False
        return seconds if asleep else min(seconds, self._cpu_at_last_chance - before)


def traffic(pid: int, thread: int | None = None) -> tuple[int, int]:
    """The bytes that a process, or one of its threads, has read and written through any descriptor."""
    file = Path(f"/proc/{pid}/task/{thread}/io" if thread else f"/proc/{pid}/io")
    read, written = _counters(file, b"rchar:", b"wchar:")
    return read, written


def private_mebibytes(pid: int) -> int:
    """What the host cannot take back from a process. Quick enough to be asked all the time."""
    _, resident, of_files, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
    return (resident - of_files) * _PAGE >> 20


def is_stopped(pid: int) -> bool:
    """By a signal."""
    return _stat(Path(f"/proc/{pid}"))[0] == b"T"


def is_full(folder: Path) -> bool:
    try:
        return shutil.disk_usage(folder).free < _FULL_BELOW
    except OSError:
        return False


def need_room(folder: Path, size: int) -> None:
    if shutil.disk_usage(folder).free < size + _HEADROOM:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _stat(folder: Path) -> list[bytes]:
    """The fields after the name, starting with the state."""
    return (folder / "stat").read_bytes().rpartition(b")")[2].split()


def _counters(file: Path, *names: bytes) -> list[int]:
    words = file.read_bytes().split()
    return [int(words[words.index(name) + 1]) for name in names]

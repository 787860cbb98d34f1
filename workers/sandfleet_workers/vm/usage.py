"""What the host's kernel knows of a VMM's process, and of the disk beneath it."""

import contextlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

_FULL_BELOW = 4 << 20
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


@dataclass(frozen=True)
class Usage:
    cpu_seconds: float
    memory_bytes: int  # private: pages that a clone still shares with its base do not count


class Meter:
    def __init__(self, pid: int) -> None:
        self._folder = Path(f"/proc/{pid}")
        self._last = Usage(0.0, 0)
        self._cpu_at_last_chance = 0.0
        self._stopped = False

    def stop(self) -> None:
        """Keep to the last reading, since the process's number may pass to another."""
        self._stopped = True

    def usage(self) -> Usage:
        if not self._stopped:
            with contextlib.suppress(OSError, ValueError):  # it has just ended
                fields = _stat(self._folder)
                words = (self._folder / "status").read_bytes().split()
                kib = sum(int(words[words.index(name) + 1]) for name in (b"RssAnon:", b"VmSwap:"))
                self._last = Usage((int(fields[11]) + int(fields[12])) / _TICKS_PER_SECOND, kib * 1024)
        return self._last

    def chance(self, seconds: float) -> float:
        """Estimate for how much of the last `seconds` the guest could have run.

        All of it, if the VMM sleeps of its own will. If it waits for a CPU or the disk, or has been
        stopped by a signal, only the CPU time that it got.
        """
        before, self._cpu_at_last_chance = self._cpu_at_last_chance, self.usage().cpu_seconds
        try:
            asleep = all(_stat(thread)[0] == b"S" for thread in (self._folder / "task").iterdir())
        except OSError:
            asleep = False
        return seconds if asleep else min(seconds, self._cpu_at_last_chance - before)


def is_full(folder: Path) -> bool:
    try:
        return shutil.disk_usage(folder).free < _FULL_BELOW
    except OSError:
        return False


def _stat(folder: Path) -> list[bytes]:
    """The fields after the name, starting with the state."""
    return (folder / "stat").read_bytes().rpartition(b")")[2].split()

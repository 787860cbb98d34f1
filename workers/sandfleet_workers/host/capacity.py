"""What a worker advertises, where its settings do not say."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from sandfleet.models.spec.units import MIB
from sandfleet_store.ledger.scheduling.view import ResourceVector
from sandfleet_store.runtime.settings import Settings

from ..vm.disk_space import CACHES

# The rest is for the worker, the VMMs themselves and the page cache that holds the snapshots.
_FOR_GUESTS = 0.75
_CGROUPS = Path("/sys/fs/cgroup")


def host_cpus() -> int:
    return len(os.sched_getaffinity(0))


def host_memory() -> int:
    """MiB: the machine's memory, or the tightest limit of a cgroup that holds this process."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for group in (Path(path), *Path(path).parents):
                with suppress(OSError, ValueError):
                    limits.append(int((_CGROUPS / controllers / group.relative_to("/") / name).read_text()))
    return min(limits) // MIB


def free_disk(home: Path) -> int:
    """MiB, with what the worker's caches would give up."""
    cached = 0
    for path in (path for cache in CACHES for path in (home / cache).rglob("*")):
        with suppress(FileNotFoundError):
            status = path.lstat()
            cached += status.st_blocks * 512 * (status.st_nlink == 1)
    return (shutil.disk_usage(home).free + cached) // MIB


def capacity(settings: Settings) -> ResourceVector:
    cpus = max(settings.cpus or host_cpus(), settings.slots or 0)
    return ResourceVector(
        slots=settings.slots or cpus,
        cpus=cpus,
        memory=settings.memory or int(host_memory() * _FOR_GUESTS),
        disk=settings.disk or free_disk(settings.home),
    )

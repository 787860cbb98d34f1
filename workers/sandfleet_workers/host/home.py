"""A worker's own folder. Its lock is what makes everything found in it a leftover."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sandfleet.errors import HostError
from sandfleet.models.local.embedded import make_private_folder


@dataclass(frozen=True)
class WorkerHome:
    id: str
    machines: Path
    spool: Path
    packages: Path
    disks: Path  # of sandboxes, until they are stored
    audit: Path  # events, until they are sent


@contextmanager
def locked_home(home: Path) -> Iterator[WorkerHome]:
    folder = home / "worker"
    make_private_folder(folder)
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HostError(f"another worker is using {home}; give each its own SANDFLEET_HOME") from None
        shutil.rmtree(folder / "spool", ignore_errors=True)
        make_private_folder(folder / "spool")
        make_private_folder(folder / "disks")
        names = "machines", "spool", "packages", "disks", "audit"
        yield WorkerHome(_identity(descriptor), *(folder / name for name in names))
    finally:
        os.close(descriptor)


def _identity(descriptor: int) -> str:
    """Names the lock itself. An id in a file would be shared by hosts cloned from one disk image."""
    found = os.fstat(descriptor)
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256(f"{boot} {found.st_dev} {found.st_ino}".encode()).hexdigest()[:16]

"""The kit and the image that a VM starts from. Their files never change once they have a digest."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

Progress = Callable[[str], None]
"""Receives one short line for each step of a build. May be called from any thread."""


class LazyDrive(Protocol):
    """A read-only file whose bytes are fetched when they are read."""

    size: int

    def read(self, offset: int, size: int) -> Future[bytearray]:
        """Call it in a thread. It waits through an outage, and fails only for damage."""

    def in_use(self) -> AbstractContextManager[None]:
        """Around the life of a VM that has it."""


@dataclass(frozen=True)
class Kit:
    """What every guest boots, whatever its image."""

    digest: str  # SHA-256 over the bytes of the three files
    kernel: Path  # ELF with a PVH entry
    initramfs: Path
    tools: Path  # raw, read-only ext4: the agent, its Python and BusyBox


@dataclass(frozen=True)
class Stack:
    """The services of a Compose project, and the size of their VM where a job gives none."""

    services: tuple[str, ...]
    cpus: int
    memory: int
    disk: int


@dataclass(frozen=True)
class Startup:
    """What happens in a VM after its boot, and so before the snapshot from which jobs start."""

    systemd: bool = False  # the image says so to the agent; this makes the host wait for it
    start: tuple[str, ...] = ()
    ready: tuple[str, ...] = ()  # tried until it succeeds; without it, `start` must end
    ready_timeout: float = 300.0
    on_restore: tuple[str, ...] = ()  # runs in each VM after that snapshot, to renew what clones would share
    prime: tuple[str, ...] = ()  # warms that snapshot and pooled clones, when no job is waiting
    stack: Stack | None = None  # comes up before `start`


@dataclass(frozen=True)
class Image:
    """One version of a template: a root filesystem, and the defaults of commands that run in it."""

    name: str
    version: int
    digest: str  # a SHA-256 of its content
    source: Path | LazyDrive  # raw, read-only ext4
    env: Mapping[str, str] = field(default_factory=dict, compare=False)
    cwd: str = "/workspace"
    user: str = "root"
    startup: Startup = Startup()
    identity: str = ""  # tells a tenant's version from all others; empty for a stock one
    tenant: str = ""  # for whom it is started, where that matters: see `for_tenant`

    @property
    def path(self) -> Path:
        """Of one that is a plain file on this host."""
        assert isinstance(self.source, Path)
        return self.source

    @property
    def starts_up(self) -> bool:
        """Whether its boot may run anything but the agent, and so be slow or fail."""
        return bool(self.identity or self.startup.start)

    def for_tenant(self, tenant: str) -> "Image":
        """VMs of equal images may share memory. No tenants share any in which a template's code has run."""
        return replace(self, tenant=tenant) if self.starts_up else self

    @property
    def ref(self) -> str:
        return f"{self.name}@{self.version}"

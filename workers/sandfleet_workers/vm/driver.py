"""What Sandfleet needs of a VMM. Nothing above this interface names one."""

import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

Accel = Literal["kvm", "tcg"]

# A VMM runs in its VM's own folder and knows its files by these names alone, as a jail would need it.
KERNEL = "kernel"
INITRAMFS = "initramfs"
TOOLS = "tools"
IMAGE = "image"
DISK = "disk"  # for a boot: raw, with an empty file system
BASE = "base"  # for a restore: the folder that `Vm.save` filled


class VmFault(Exception):
    """The fleet's fault: a VMM died or would not start, or the host's disk is full."""


class DiskFull(VmFault):
    def __init__(self, folder: Path) -> None:
        super().__init__(f"the host's disk is full under {folder}; free some space there")


class AccelFault(VmFault):
    """The accelerator cannot run guests on this host."""


@dataclass(frozen=True)
class Shape:
    cpus: int
    memory: int  # MiB
    disk: int  # MiB


@dataclass(frozen=True)
class VmSpec:
    folder: Path
    shape: Shape
    deadline_scale: float = 1.0


class Vm(Protocol):
    """A VMM's process. Its drives are, in order: tools, image, writable disk, spare."""

    @property
    def pid(self) -> int: ...

    @property
    def channel(self) -> socket.socket:
        """A byte stream to the agent, which the caller takes over."""

    async def ended(self) -> Exception:
        """Wait until the guest can run no more, and return GuestLost or VmFault, by whose fault it is."""

    async def pause(self) -> None: ...

    async def resume(self) -> None: ...

    async def insert_spare(self, name: str) -> None:
        """Let the spare drive show a raw file from the VM's folder."""

    async def save(self, target: Path) -> None:
        """End a VM that was booted as `savable`, and move all that a restore needs into `target`."""

    async def kill(self) -> None:
        """End the process and release its descriptors."""


class Driver(Protocol):
    @property
    def vmm(self) -> str: ...

    @property
    def version(self) -> str: ...

    @property
    def accel(self) -> Accel: ...

    @property
    def cpu_model(self) -> str: ...

    @property
    def fingerprint(self) -> str:
        """Stands for whatever else must be the same for a snapshot to load."""

    async def boot(self, spec: VmSpec, *, savable: bool) -> Vm:
        """Return a running VM."""

    async def restore(self, spec: VmSpec) -> Vm:
        """Return a running clone, which leaves its base unchanged."""

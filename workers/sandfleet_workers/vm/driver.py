"""What Sandfleet needs of a VMM. Nothing above this interface names one."""

import asyncio
import errno
import math
import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

from sandfleet_store.runtime.aio import uncancellable
from sandfleet_templates.models import LazyDrive
from sandfleet_workers.jail.jail import Jail
from sandfleet_workers.network.namespace import GuestNetwork
from sandfleet_workers.vm.layout import VOLUMES
from sandfleet_workers.vm.spare import SpareDrive

Accel = Literal["kvm", "tcg"]

PLATFORM = "{0.vmm} {0.version}, {0.accel}, CPU {0.cpu_model}"
"""Describes a driver, or the host of a snapshot."""

_STALL_AFTER_CANCEL = 5.0
_VMM_TIMEOUT = 120  # seconds, counted one by one, so that a stall of the worker itself counts as one


class VmFault(Exception):
    """The fleet's fault: a VMM died or would not start, or the host's disk is full."""

    crashed = False  # the VMM failed by itself under a running guest, which may have caused that
    by_host = False  # no guest can cause it: the VMM was killed, or the host's disk failed


class DiskFailed(VmFault):
    by_host = True


class DiskFull(VmFault):
    by_host = True

    def __init__(self, folder: Path) -> None:
        super().__init__(f"the host's disk is full under {folder}; free some space there")


class DataDamaged(VmFault):
    """What the fleet has stored cannot be read, on this host or any other."""


class AccelFault(VmFault):
    """The accelerator cannot run guests on this host."""


@contextmanager
def as_fault(outcome: str, folder: Path) -> Iterator[None]:
    """Turn the errors of files under `folder` into faults."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFull(folder) from error
        raise VmFault(f"{outcome}: {error}") from error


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
    # Files that the disk starts from and leaves unchanged: raw, then layers. The raw one may be shorter.
    disk: tuple[str, ...] = ()
    inserted: bool = False  # the spare drive shows its file from the start
    network: GuestNetwork | None = None
    jail: Jail = field(default_factory=lambda: Jail.absent("none was given"))
    # Files as they were at the start, which their owner may delete or replace while the VMM has them open.
    borrowed: Mapping[str, os.stat_result] = field(default_factory=dict)
    lazy: Mapping[str, LazyDrive] = field(default_factory=dict)  # read-only drives that are no files there

    @property
    def spare(self) -> SpareDrive | None:
        return drive if isinstance(drive := self.lazy.get(VOLUMES), SpareDrive) else None


class Vm(Protocol):
    """A VMM's process. Its drives are, in order: tools, image, writable disk, spare."""

    pid: int
    channel: socket.socket  # a byte stream to the agent, which the caller takes over

    async def ended(self) -> Exception:
        """Wait until the guest can run no more, and return GuestLost or VmFault, by whose fault it is."""

    async def pause(self) -> None: ...

    async def resume(self) -> None: ...

    async def insert_spare(self) -> None:
        """Let the spare drive show the raw file `INSERTED` in the VM's folder."""

    async def show_volumes(self, drive: SpareDrive) -> None:
        """Let the spare drive show all that `drive` has now. It is the same each time, and its spec's."""

    async def announce_disk_size(self) -> None:
        """Have a running clone read the size of its writable disk again, which may exceed its base's."""

    async def throttle_disk(self, bytes_per_second: int | None) -> None:
        """Limit reads and writes together, on the writable disk and on the spare. No snapshot keeps this."""

    @property
    def disk_files(self) -> Sequence[str]:
        """All that hold the writable disk, now and after a capture that is prepared: raw, then layers."""

    async def honour_flushes(self) -> None:
        """From now on, what the guest flushes to its disk outlives a crash of the host."""

    def disk_traffic(self) -> tuple[int, int]:
        """The bytes read and written so far, for all drives."""

    def seconds_stalled(self) -> float:
        """For how long in all it has waited for the bytes of a lazy drive."""

    async def save(self, target: Path) -> None:
        """End a VM that was booted as `savable`, and move all that a restore needs into `target`."""

    @property
    def sealed(self) -> Sequence[str]:
        """The files that held the disk at the last capture, and change no more: raw, then layers."""

    async def prepare_capture(self, target: Path, *, follows_last: bool) -> None:
        """Do what needs no pause. With `follows_last`, pages that the last capture has may be left out."""

    async def copy_ahead(self) -> None:
        """Shorten the pause of the prepared capture, by copying memory while the guest runs."""

    async def capture(self, target: Path) -> None:
        """Pause, seal the disk, and write the devices and the changed pages into `target`.

        Nothing may use the channel meanwhile. Even after a failure the VM can resume.
        """

    async def finish_capture(self) -> list[Path]:
        """Return the layers of the changed pages, oldest first. The guest may be running again."""

    async def merge_newest(self, count: int) -> None:
        """Replace that many sealed layers by one, without a pause."""

    async def kill(self) -> None:
        """End the process and release its descriptors. The caller must not cancel this."""


async def wait_for_vmm(
    future: "asyncio.Future[Any]", failure: str, deadline_scale: float, stalled: Callable[[], float] = float
) -> None:
    """For a driver: wait for what a VMM has to do, or raise a fault that begins with `failure`.

    A VMM finishes its reads before it pauses, so the seconds for which those are `stalled` do not count.
    """
    seconds, waited, before = math.ceil(_VMM_TIMEOUT * deadline_scale), 0, stalled()
    while waited - (stalled() - before) < seconds:
        await asyncio.wait([future], timeout=1)
        if future.done():
            return
        waited += 1
    raise VmFault(f"{failure} within {seconds} s")


async def finish_step(vm: Vm, step: Awaitable[None]) -> None:
    """Like `uncancellable`. But a cancellation ends a VM that keeps waiting for the store instead.

    That wait has no limit, and would hold up a kill, or the worker's exit, for as long as an outage lasts.
    """

    async def wait_or_kill() -> None:
        before = vm.seconds_stalled()
        while not task.done() and vm.seconds_stalled() - before < _STALL_AFTER_CANCEL:
            await asyncio.wait([task], timeout=1)
        if not task.done():
            await vm.kill()
        await asyncio.gather(task, return_exceptions=True)

    try:
        await asyncio.wait([task := asyncio.ensure_future(step)])
    except asyncio.CancelledError:
        await uncancellable(wait_or_kill())
        raise
    task.result()


async def killed_on_failure(vm: Vm, start: Awaitable[None]) -> Vm:
    """For a driver: leave nothing of a VM whose start fails."""
    try:
        await start
    except BaseException:
        vm.channel.close()
        await uncancellable(vm.kill())
        raise
    return vm


@dataclass(frozen=True)
class Driver(ABC):
    vmm: str
    program: str
    version: str
    accel: Accel
    cpu_model: str
    max_cpus: int  # of one guest
    fingerprint: str  # of whatever else must be the same for a base snapshot to load
    compat: str  # equal on hosts that can resume one another's guests
    no_network: str | None  # why its guests have no NIC; otherwise each needs a network in its `VmSpec`
    jail: Jail  # with the layers that work on this host

    has_lazy_drives: ClassVar[bool] = False

    @abstractmethod
    async def boot(self, spec: VmSpec, *, savable: bool) -> Vm:
        """Return a running VM."""

    @abstractmethod
    async def restore(self, spec: VmSpec) -> Vm:
        """Return a running clone, which leaves its base unchanged."""

"""The spare drive of a VM with volumes: its read-only inputs at the start, and each volume at an offset."""

import contextlib
import os
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol

from sandfleet_store.runtime.aio import in_bulk_thread, in_thread
from sandfleet_templates.models import LazyDrive
from sandfleet_templates.rootfs.budget import MAX_SIZE
from sandfleet_workers.guest import GuestError
from sandfleet_workers.vm.formats import sparse

# The guest learns a drive's size at boot. So the spare is as large as anything it may show later.
SPARE_SIZE = 1 << 40

_FIRST_VOLUME = 2 * MAX_SIZE  # past the largest image of inputs
_ALIGNMENT = 1 << 20
_MOST_VOLUMES = 64


class VolumeImage(LazyDrive, Protocol):
    async def write_into(self, descriptor: int, offset: int) -> None: ...


class SpareDrive:
    """Nothing ever moves or leaves, as the guest's memory may still refer to it."""

    size = SPARE_SIZE

    def __init__(self, inputs: Path | None = None, volumes: Mapping[int, VolumeImage] | None = None) -> None:
        self.inputs, self.volumes = inputs, dict(volumes or {})
        self._written: set[int] = set()

    def add(self, image: VolumeImage) -> int:
        """Return its offset."""
        end = max((offset + each.size for offset, each in self.volumes.items()), default=_FIRST_VOLUME)
        offset = end + -end % _ALIGNMENT
        if len(self.volumes) == _MOST_VOLUMES or offset + image.size > self.size:
            raise GuestError(
                f"a VM has at most {_MOST_VOLUMES} volumes of {(self.size - _FIRST_VOLUME) >> 30} GiB, "
                "with those of the VMs that it starts from"
            )
        self.volumes = self.volumes | {offset: image}  # another thread may be reading the old one
        return offset

    def read(self, offset: int, size: int) -> Future[bytearray]:
        for start, image in self.volumes.items():
            if start <= offset < start + image.size:
                return image.read(offset - start, size)
        data = bytearray(size)
        if self.inputs and offset < _FIRST_VOLUME:
            with self.inputs.open("rb", buffering=0) as file:
                os.preadv(file.fileno(), [data], offset)
        (done := Future[bytearray]()).set_result(data)
        return done

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        """The ledger keeps a mounted volume. Nothing is fetched ahead, as each job reads other files."""
        return contextlib.nullcontext()

    async def write_to(self, path: Path) -> None:
        """For a VMM that reads only plain files: add what the file lacks since the last call."""
        with await in_thread(
            lambda: open(os.open(path, os.O_WRONLY | os.O_CREAT), "wb", buffering=0)
        ) as file:
            os.fchmod(file.fileno(), 0o644)
            os.truncate(file.fileno(), self.size)
            if self.inputs and 0 not in self._written:
                await in_bulk_thread(_copy_start, self.inputs, file.fileno())
                self._written.add(0)
            for offset in self.volumes.keys() - self._written:
                await self.volumes[offset].write_into(file.fileno(), offset)
                self._written.add(offset)


def _copy_start(source: Path, target: int) -> None:
    with source.open("rb", buffering=0) as file:
        while data := file.read(_ALIGNMENT):
            sparse.write_at(target, data, file.tell() - len(data))

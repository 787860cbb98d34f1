"""A VM's writable disk in Firecracker: a raw file of its own, and the sealed files to compare it with.

All of this blocks.
"""

import contextlib
import errno
import fcntl
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from sandfleet_workers.vm.driver import VmSpec
from sandfleet_workers.vm.formats import qcow2, sparse
from sandfleet_workers.vm.formats.qcow2 import CLUSTER
from sandfleet_workers.vm.layout import DISK
from sandfleet_workers.vm.process.usage import need_room

_FICLONE = 0x40049409
_EMPTY = "empty"  # the raw file beneath the layers of a VM that began with a new file system
_ZEROS = bytes(CLUSTER)
_ROOM_AHEAD = 256  # clusters


class RawDisk:
    def __init__(self, spec: VmSpec) -> None:
        self.sealed = list(spec.disk)
        self._folder, self._size = spec.folder, spec.shape.disk << 20
        self._names = (f"sealed-{number}" for number in itertools.count(1))
        self._reflinked: Path | None = None

    def lay_out(self) -> None:
        """Make the VM's own file. Without sealed files it is there already."""
        if not self.sealed:
            make_hole(self._folder / _EMPTY, self._size)
            self.sealed = [_EMPTY]
            return
        sparse.copy(self._folder / self.sealed[0], self._folder / DISK)
        os.truncate(self._folder / DISK, self._size)  # a base's disk may be smaller
        with self._layers(self.sealed[1:]) as layers, open(self._folder / DISK, "r+b", buffering=0) as disk:
            for number in sorted(layers.places):
                # Zeros over a hole stay a hole, or a small layer could fill the host's disk.
                data, offset = layers.read(number), number * CLUSTER
                if data != _ZEROS or _cluster(disk.fileno(), offset) != _ZEROS:
                    sparse.write_at(disk.fileno(), data, offset)

    def hold(self, workspace: Path) -> None:
        """Keep the disk as it is now, while the VM stands still. `seal` finishes that."""
        self._reflinked = None
        if _share_blocks(self._folder / DISK, workspace / DISK):
            self._reflinked = workspace / DISK
        else:
            self._add_layer(self._folder / DISK)

    def seal(self) -> None:
        if reflinked := self._reflinked:
            self._reflinked = None
            self._add_layer(reflinked)

    def merge_newest(self, count: int) -> None:
        kept, old = self.sealed[:-count], self.sealed[-count:]
        with self._layers(old) as layers:
            merged = self._write(layers.clusters())
        self.sealed = [*kept, merged]
        for name in old:
            (self._folder / name).unlink()

    def _add_layer(self, disk: Path) -> None:
        """Of all that differs from the sealed files. Nothing says what that is, so all data is compared."""
        with (
            open(disk, "rb") as new,
            open(self._folder / self.sealed[0], "rb") as raw,
            self._layers(self.sealed[1:]) as layers,
        ):

            def differing() -> Iterator[tuple[int, bytes]]:
                for number in sorted({*_with_data(new.fileno()), *_with_data(raw.fileno()), *layers.places}):
                    offset = number * CLUSTER
                    old = layers.read(number) if number in layers.places else _cluster(raw.fileno(), offset)
                    if (data := _cluster(new.fileno(), offset)) != old:
                        yield number, data

            changes = differing()
            if first := next(changes, None):
                self.sealed = [*self.sealed, self._write(itertools.chain([first], changes))]

    def _write(self, clusters: Iterator[tuple[int, bytes]]) -> str:
        def while_there_is_room() -> Iterator[tuple[int, bytes]]:
            for count, cluster in enumerate(clusters):
                if not count % _ROOM_AHEAD:
                    need_room(self._folder, _ROOM_AHEAD * CLUSTER)
                yield cluster

        name = next(self._names)
        try:
            qcow2.write(while_there_is_room(), self._size, self._folder / name)
        except OSError:
            (self._folder / name).unlink(missing_ok=True)
            raise
        return name

    def _layers(self, names: Sequence[str]) -> contextlib.AbstractContextManager[qcow2.Layers]:
        return qcow2.open_layers((self._folder / name for name in names), self._size)


def make_hole(path: Path, size: int) -> None:
    with open(path, "xb") as file:
        file.truncate(size)
    path.chmod(0o444)


def _cluster(descriptor: int, offset: int) -> bytes:
    return os.pread(descriptor, CLUSTER, offset).ljust(CLUSTER, b"\0")


def _with_data(descriptor: int) -> Iterator[int]:
    for start, end in sparse.extents(descriptor, CLUSTER):
        yield from range(start // CLUSTER, (end - 1) // CLUSTER + 1)


def _share_blocks(source: Path, target: Path) -> bool:
    """Copy in next to no time, if the file system can, as XFS and Btrfs do."""
    with open(source, "rb") as old, open(target, "xb") as new:
        try:
            fcntl.ioctl(new, _FICLONE, old.fileno())
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
                raise
            return False
    return True

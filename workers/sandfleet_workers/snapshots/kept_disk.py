"""A VM's disk, kept apart from the VM so that it outlives both the VM and this process.

The folder has a hard link to every file of the disk that is on this host, so no sweep or eviction can take
one away, and a record of what they are. Each change is flushed before the guest can depend on it.
"""

import contextlib
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from sandfleet_store.objects.folder import flush
from sandfleet_workers.parts.part import Part
from sandfleet_workers.snapshots.manifest import SnapshotHost, SnapshotTemplate
from sandfleet_workers.vm.driver import Shape
from sandfleet_workers.vm.formats import sparse

_RECORD = "record.json"
_FILES = "files"
_CAPTURE = "capture"
_CAPTURED = "captured"  # a link to the manifest among the capture's parts


class DiskFile(BaseModel, frozen=True):
    name: str
    shared: bool = False
    stored: Part | None = None  # instead of a link, for one that is read lazily and that the ledger keeps


class DiskRecord(BaseModel, frozen=True):
    """A later release may find this after a crash: add fields with defaults, and change none."""

    format: Literal[1] = 1
    host: SnapshotHost
    shape: Shape
    hostname: str
    kit: str
    template: SnapshotTemplate
    image: DiskFile
    disk: tuple[DiskFile, ...]  # a raw file, then layers, oldest first
    spare: DiskFile | None
    spare_path: str | None
    volumes: dict[int, Part] = {}  # which the ledger keeps


class KeptDisk:
    """All of this blocks. Whoever makes one may keep files of their own in its folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def is_whole(self) -> bool:
        return (self.folder / _RECORD).exists()

    def create(self, files: Mapping[str, bytes]) -> None:
        self.folder.mkdir(mode=0o700)
        (self.folder / _FILES).mkdir()
        for name, content in files.items():
            _write(self.folder / name, content)
        flush(self.folder.parent)

    def add(self, name: str, content: bytes) -> None:
        draft = self.folder / f"{name}.draft"
        _write(draft, content)
        draft.rename(self.folder / name)
        flush(self.folder)

    def path(self, file: DiskFile) -> Path:
        return self.folder / _FILES / file.name

    def link(self, file: DiskFile, source: Path) -> None:
        """Raises OSError if the source is gone, another user's, or on another file system."""
        if not (target := self.path(file)).exists():
            sparse.link(source, target)
            flush(target)

    def record(self) -> DiskRecord:
        return DiskRecord.model_validate_json((self.folder / _RECORD).read_bytes())

    def describe(self, record: DiskRecord) -> None:
        """Its files must have been linked. All others go."""
        flush(self.folder / _FILES)
        self.add(_RECORD, record.model_dump_json().encode())
        needed = {self.path(file) for file in (record.image, *record.disk, record.spare) if file}
        for path in set((self.folder / _FILES).iterdir()) - needed:
            path.unlink()

    def keep_capture(self, manifest: str, parts: Sequence[tuple[str, Path]]) -> None:
        """Also keep a snapshot after which the guest has not run. Its hashes show what a crash has left."""
        (folder := self.folder / _CAPTURE).mkdir()
        for sha256, path in dict(parts).items():
            (folder / sha256).hardlink_to(path)
        (self.folder / _CAPTURED).symlink_to(f"{_CAPTURE}/{manifest}")

    def capture(self) -> Path | None:
        """The manifest of the kept snapshot, beside its parts. Each is named by its hash."""
        link = self.folder / _CAPTURED
        return link.resolve() if link.exists() else None

    def drop_capture(self) -> None:
        """Before the guest runs again."""
        with contextlib.suppress(FileNotFoundError):
            (self.folder / _CAPTURED).unlink()
            flush(self.folder)
        shutil.rmtree(self.folder / _CAPTURE, ignore_errors=True)

    def remove(self) -> None:
        (self.folder / _RECORD).unlink(missing_ok=True)  # first, so that half a disk never counts as whole
        shutil.rmtree(self.folder, ignore_errors=True)


def _write(path: Path, content: bytes) -> None:
    path.write_bytes(content)
    flush(path)

"""A stage's file system. Changes are queued, and an image is written only when something needs one."""

import hashlib
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from sandfleet.errors import TooLarge
from sandfleet_templates.rootfs import ImageBuilder, ImageLimits
from sandfleet_templates.rootfs.budget import Budget
from sandfleet_templates.rootfs.reader import Ext4Reader
from sandfleet_templates.rootfs.trees import copy_tree

_IMAGES = 3  # of the largest size, in one build's folder
_MEANING = 2  # raise it when equal steps no longer give equal files, so that no cached one is reused

Change = Callable[[ImageBuilder], None]


@dataclass(frozen=True)
class BuildFolder:
    """Where one build works. `stack` closes the files that it has open."""

    folder: Path
    limits: ImageLimits
    cancel: threading.Event
    stack: ExitStack
    # Whole seconds, as in the layers of RUN, whose files must not seem older than what they are made from.
    now: int = field(default_factory=lambda: int(time.time()) * 10**9)

    def new_file(self) -> Path:
        sizes = (min(found.st_size, found.st_blocks * 512) for found in map(Path.stat, self.folder.iterdir()))
        if sum(sizes) > (most := _IMAGES * self.limits.size):
            raise TooLarge(
                f"its images and layers together take more than {most >> 20} MiB; use fewer stages"
            )
        return self.folder / secrets.token_hex(8)

    def budget(self) -> Budget:
        return Budget(self.limits, self.cancel)

    def builder(self, path: Path) -> ImageBuilder:
        return ImageBuilder(path, self.limits, cancel=self.cancel, now=self.now)

    def read(self, image: Path) -> Ext4Reader:
        return Ext4Reader(self.stack.enter_context(image.open("rb")), self.budget())


def chain_key(*parts: object) -> str:
    return hashlib.sha256(repr((_MEANING, parts)).encode()).hexdigest()


class StageFiles:
    """Equal keys mean equal content, but for the times of copied files."""

    def __init__(self, work: BuildFolder, base: Callable[[], Path] | None, key: str) -> None:
        self.key = key
        self.has_copied = False  # since the last RUN
        self._work, self._base = work, base
        self._own: Path | None = None
        self._pending: list[Change] = []

    def next_stage(self) -> "StageFiles":
        files = StageFiles(self._work, self.image, self.key)
        files.has_copied = self.has_copied
        return files

    def change(self, change: Change, *identity: object, copies: bool = True) -> None:
        self.has_copied = copies
        self._pending.append(change)
        self.key = chain_key(self.key, *identity)

    def image(self) -> Path:
        old = self._own or (self._base() if self._base else None)
        if old and not self._pending:
            return old
        work, new = self._work, self._work.new_file()
        with work.builder(new) as builder:
            if old:
                with old.open("rb") as file:
                    reader = Ext4Reader(file, work.budget())
                    if reader.is_own:
                        builder.start_from(reader)
                    else:
                        copy_tree(builder, [], reader, reader.names.root)
            for change in self._pending:
                change(builder)
            builder.finish()
        if self._own:
            self._own.unlink()
        self._own, self._pending = new, []
        return new

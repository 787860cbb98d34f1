"""Free space on a worker's disk, which its caches give up before anything else runs out of it."""

import asyncio
import contextlib
import fcntl
import math
import os
import shutil
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from sandfleet.models.spec.units import MIB
from sandfleet_store.runtime.aio import in_bulk_thread
from sandfleet_workers.vm.bases import remove_folders

_CHECK_EVERY = 0.25
# A twentieth of the disk stays free, within these bounds.
_LEAST, _MOST = 256 * MIB, 4096 * MIB
_LAST_RESORT = 128 * MIB
_IN_USE_FOR = 10.0  # or an index could go between its download and the request that waits for it

CACHES = _PARTS, _PACKAGES, _BASES = "worker/machines/parts", "worker/packages", "worker/machines/bases"
"""In a worker's home. What is not stored yet has hard links elsewhere, so deleting these loses nothing."""

Shrink = Callable[[int], Awaitable[bool]]
"""Deletes about so many bytes of a cache, and says whether there was anything to delete."""


def free_space(folder: Path) -> tuple[int, int]:
    """The bytes that are free, and those that caches should leave free. The folder need not exist yet."""
    usage = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists()))
    return usage.free, min(max(usage.total // 20, _LEAST), _MOST)


class DiskSpace:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._caches: list[Shrink] = []
        self._last_resorts: list[Shrink] = []
        self._shrinking = asyncio.Lock()

    def add(self, shrink: Shrink, *, last_resort: bool = False) -> None:
        """Caches shrink in this order, and a last resort only when the disk is almost full."""
        (self._last_resorts if last_resort else self._caches).append(shrink)

    def spare(self) -> int:
        """The bytes that can be written before caches have to shrink. Negative if they must shrink now."""
        free, reserve = free_space(self._folder)
        return free - reserve

    def is_almost_full(self) -> bool:
        return self._before_last_resort() < 0

    async def make_room(self, size: int = 0) -> None:
        """For so many bytes that are about to be written, as far as the caches can."""
        if self.spare() >= size:
            return
        async with self._shrinking:
            for caches, left in ((self._caches, self.spare), (self._last_resorts, self._before_last_resort)):
                for shrink in caches:
                    # Ask the disk each time: deleting a file that has another link frees nothing.
                    while (missing := size - left()) > 0 and await shrink(missing):
                        pass

    async def watch(self) -> None:
        """One round. Guests, and other programs on the host, write without asking first."""
        await self.make_room()
        await asyncio.sleep(_CHECK_EVERY)

    def _before_last_resort(self) -> int:
        return free_space(self._folder)[0] - _LAST_RESORT


class OldestFirst:
    """A cache whose owner notices by itself that a file is gone, and touches those that it uses."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    async def shrink(self, size: int) -> bool:
        return await in_bulk_thread(self.delete, size, time.time() - _IN_USE_FOR)

    def delete(self, size: int, used_before: float = math.inf) -> bool:
        found, freed = [], 0
        for path in self._folder.rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                if path.is_file() and not path.name.startswith("draft") and status.st_mtime < used_before:
                    found.append((status.st_mtime_ns, status.st_blocks * 512, path))
        for _, space, path in sorted(found):
            path.unlink(missing_ok=True)
            if (freed := freed + space) >= size:
                break
        return bool(found)


def shrink_caches(home: Path) -> None:
    """For a disk too full to start a worker on. A running one does this itself."""
    with contextlib.ExitStack() as stack, contextlib.suppress(FileNotFoundError, BlockingIOError):
        stack.callback(os.close, lock := os.open(home / "worker", os.O_RDONLY | os.O_DIRECTORY))
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        space = DiskSpace(home)
        for cache in (_PARTS, _PACKAGES):
            while (missing := -space.spare()) > 0 and OldestFirst(home / cache).delete(missing):
                pass
        for base in sorted((home / _BASES).iterdir(), key=os.path.getmtime):
            if space.is_almost_full():
                remove_folders(base)

"""The parts and packs that are on this host, each kept while it is pinned or there is room."""

import asyncio
import contextlib
import os
import re
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from sandfleet_store.runtime.aio import in_bulk_thread, in_thread, start_in_bulk_thread, uncancellable
from sandfleet_workers.parts.metrics import CacheMetrics
from sandfleet_workers.vm.disk_space import DiskSpace
from sandfleet_workers.vm.formats import sparse

_FILE = re.compile(r"([0-9a-f]{64}|[0-9a-f]{32})\.(.*)\.[0-9a-f]+")  # a part or a pack, and its owner
_LEAST = 256 << 10  # what any file counts for, which also bounds their number

Stamp = tuple[int, int, int, int]


class CacheKey(NamedTuple):
    """Two tenants' equal files are two files, so that neither can tell by timing what the other has."""

    owner: str  # a tenant, or FLEET
    name: str

    @property
    def is_pack(self) -> bool:
        return len(self.name) == 32


@dataclass(eq=False)
class CachedPart:
    key: CacheKey
    path: Path  # ends at random, so that removing it in the background never hits a newer file of that key
    space: int
    stamp: Stamp | None  # of the file when all its bytes were last known to be right
    made_of: tuple[CacheKey, ...]  # whose content it holds: itself, unless it is derived from others
    pins: int = 0
    sources: set[Stamp] = field(default_factory=set)


class PartCache:
    """Nothing here is flushed. Instead, what an earlier worker left is hashed before its first use.

    When files must go, they are the least recently used of the owner that has most.
    """

    def __init__(self, folder: Path, space: DiskSpace | None = None) -> None:
        self.folder = folder
        self.space = space or DiskSpace(folder)
        self.space.add(self._shrink)
        self.capacity: int | None = None
        self.changes = 0  # files that have come or gone
        self.hashed: dict[Stamp, str] = {}  # the files outside from which shared parts were made
        self._files: dict[CacheKey, CachedPart] = {}
        self._idle: dict[str, dict[CachedPart, None]] = {}  # by owner, the least recently used first
        self._idle_bytes = Counter[str]()
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self._removals: set[asyncio.Future[None]] = set()
        self._leftovers: list[Path] = []
        self.metrics = CacheMetrics(
            lambda: sum(file.space for file in self._files.values()), lambda: self.capacity or 0
        )
        found = [(path, path.lstat()) for path in folder.glob("*")]
        for path, status in sorted(found, key=lambda pair: pair[1].st_ctime_ns):
            if (match := _FILE.fullmatch(path.name)) and (
                key := CacheKey(match[2], match[1])
            ) not in self._files:
                self._enter(CachedPart(key, path, _space(status), None, (key,)))
            else:
                self._leftovers.append(path)

    def limit(self, size: int) -> None:
        """Keep to this many bytes from now on, beyond those that are pinned."""
        self.capacity = size
        self._trim()

    @property
    def idle_space(self) -> int:
        return self._idle_bytes.total()

    def idle(self) -> list[CachedPart]:
        """The files that nobody uses."""
        return [file for group in self._idle.values() for file in group]

    def newest(self, most: int) -> list[CachedPart]:
        """The files that came last, in the order in which they did."""
        return list(islice(reversed(self._files.values()), most))[::-1]

    def get(self, key: CacheKey) -> CachedPart | None:
        """Any thread may call this. Unless it is pinned, the file may go at any time."""
        return self._files.get(key)

    def reconcile(self, files: Iterable[CachedPart], needed: Collection[CacheKey]) -> None:
        """Delete those of these files that hold anything which the fleet no longer needs."""
        for file in files:
            if not (file.pins or all(key in needed for key in file.made_of)):
                self.evict(file)

    async def sweep(self) -> None:
        """Remove an earlier worker's drafts, and what it derived from parts, which has no hash to check."""
        leftovers, self._leftovers = self._leftovers, []
        await in_thread(_unlink, *leftovers)

    async def settle(self) -> None:
        """Wait until what was evicted has left the disk."""
        await uncancellable(asyncio.gather(*self._removals))

    def lock(self, subject: Hashable) -> asyncio.Lock:
        """Lets one of several callers do a piece of work, which the others then find done."""
        return self._locks.setdefault(subject, asyncio.Lock())

    @contextlib.asynccontextmanager
    async def draft(self, size: int = 0) -> AsyncIterator[Path]:
        """The name for a new file of up to `size` bytes, which is removed unless it is `adopt`ed."""
        await self.space.make_room(size)
        path = self.folder / f"draft.{secrets.token_hex(8)}"
        await in_thread(self.folder.mkdir, 0o700, True, True)
        try:
            yield path
        finally:
            await in_thread(_unlink, path)

    async def adopt(self, key: CacheKey, draft: Path, made_of: tuple[CacheKey, ...]) -> CachedPart:
        """Keep a finished draft, unless a sound file has its key. Return that or the new one, pinned."""
        async with self.lock(("adopt", key)):
            if file := await self.find(key):
                return file
            path = self._new_path(key)
            status = await in_thread(lambda: draft.rename(path).stat())
            self._enter(file := CachedPart(key, path, _space(status), stamp_of(status), made_of))
            self.pin(file)
            return file

    async def find(self, key: CacheKey) -> CachedPart | None:
        """Pin a part if it is here and sound."""
        if (file := self._files.get(key)) is None:
            return None
        self.pin(file)
        is_sound = None
        try:
            is_sound = await self.verify(file)
        finally:
            if not is_sound:
                self.unpin(file)
        return file if is_sound else None

    async def verify(self, file: CachedPart) -> bool:
        """Evict a part that is gone or has changed."""
        async with self.lock(file):
            stamp = await in_thread(_stamp_if_there, file.path)
            if stamp and (stamp == file.stamp or await in_bulk_thread(_has_digest, file.path, file.key.name)):
                file.stamp = stamp
                return True
        self.evict(file)
        return False

    @contextlib.asynccontextmanager
    async def growing(self, key: CacheKey, size: int) -> AsyncIterator[Path]:
        """Around a write of up to `size` bytes to a file that has no hash as a whole, and may be new."""
        await self.space.make_room(size)
        if (file := self._files.get(key)) is None:
            self._enter(file := CachedPart(key, self._new_path(key), _LEAST, None, (key,)))
        self.pin(file)
        try:
            await in_thread(self.folder.mkdir, 0o700, True, True)
            yield file.path
        finally:
            with contextlib.suppress(OSError):
                file.space = _space(file.path.stat())
            self.unpin(file)

    async def withdraw(self, key: CacheKey, target: Path) -> bool:
        """Move a file out, if it is here and nobody uses it."""
        if (file := self._files.get(key)) is None or file.pins:
            return False
        self._forget(file)
        with contextlib.suppress(FileNotFoundError):
            await in_thread(file.path.rename, target)
            return True
        return False

    def pin(self, file: CachedPart) -> None:
        self._mark_used(file)
        file.pins += 1

    def unpin(self, file: CachedPart) -> None:
        """It becomes the most recently used."""
        file.pins -= 1
        if not file.pins:
            self._mark_idle(file)
            self._trim()

    def evict(self, file: CachedPart) -> None:
        if self._files.get(file.key) is file:
            self._forget(file)
            removal = start_in_bulk_thread(_unlink, file.path)
            self._removals.add(removal)
            removal.add_done_callback(self._removals.discard)

    def _new_path(self, key: CacheKey) -> Path:
        return self.folder / f"{key.name}.{key.owner}.{secrets.token_hex(8)}"

    def _enter(self, file: CachedPart) -> None:
        self._files[file.key] = file
        self.changes += 1
        self._mark_idle(file)

    def _mark_idle(self, file: CachedPart) -> None:
        if self._files.get(file.key) is file:
            self._idle.setdefault(file.key.owner, {})[file] = None
            self._idle_bytes[file.key.owner] += file.space

    def _mark_used(self, file: CachedPart) -> None:
        if file in (group := self._idle.get(file.key.owner, {})):
            del group[file]
            self._idle_bytes[file.key.owner] -= file.space

    def _forget(self, file: CachedPart) -> None:
        del self._files[file.key]
        self.changes += 1
        self._mark_used(file)
        for source in file.sources:
            self.hashed.pop(source, None)

    def _trim(self) -> None:
        if self.capacity is not None:
            self._keep_only(self.capacity)

    def _keep_only(self, size: int) -> None:
        while self.idle_space > max(size, 0):
            [(owner, _)] = self._idle_bytes.most_common(1)
            self.evict(next(iter(self._idle[owner])))

    async def _shrink(self, size: int) -> bool:
        self._keep_only((before := self.idle_space) - size)
        await self.settle()
        return before > 0


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _has_digest(path: Path, sha256: str) -> bool:
    try:
        return sparse.digest(path) == sha256
    except OSError:
        return False


def _space(status: os.stat_result) -> int:
    return max(status.st_blocks * 512, _LEAST)


def _stamp_if_there(path: Path) -> Stamp | None:
    try:
        return stamp_of(path.stat())
    except FileNotFoundError:
        return None


def _unlink(*paths: Path) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()

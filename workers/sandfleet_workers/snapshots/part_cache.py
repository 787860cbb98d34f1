"""The files of snapshots that are on this host, each kept while it is pinned or there is room."""

import asyncio
import contextlib
import os
import re
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakValueDictionary

from sandfleet_store.runtime.aio import in_bulk_thread, in_thread, start_in_bulk_thread, uncancellable
from sandfleet_workers.snapshots.manifest import Part
from sandfleet_workers.vm.disk_space import DiskSpace
from sandfleet_workers.vm.formats import sparse

_PART = re.compile(r"([0-9a-f]{64})\.[0-9a-f]+")
_LEAST = 256 << 10  # what any file counts for, which also bounds their number

_Stamp = tuple[int, int, int, int]


@dataclass(eq=False)
class _PartFile:
    path: Path  # ends at random, so that removing it in the background never hits a newer file of that part
    space: int
    stamp: _Stamp | None  # of the file when its bytes were last known to be right
    made_of: tuple[str, ...]  # the parts whose content it holds: itself, unless it is derived from others
    tenant: str | None = None  # whose share of the cache it takes, once that is known
    pins: int = 0
    sources: set[_Stamp] = field(default_factory=set)


class PartCache:
    """Nothing here is flushed. Instead, a part that an earlier worker left is hashed before its first use.

    When files must go, they are the least recently used of the tenant that has most.
    """

    def __init__(self, folder: Path, space: DiskSpace | None = None) -> None:
        self.folder = folder
        self.space = space or DiskSpace(folder)
        self.space.add(self._shrink)
        self._limit: int | None = None
        self._entries: dict[str, _PartFile] = {}
        self._idle: dict[str | None, dict[str, _PartFile]] = {}  # by tenant, the least recently used first
        self._idle_bytes = Counter[str | None]()  # their bytes
        self._hashed: dict[_Stamp, str] = {}
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self._removals: set[asyncio.Future[None]] = set()
        self._leftovers: list[Path] = []
        found = [(path, path.lstat()) for path in folder.glob("*")]
        for path, status in sorted(found, key=lambda pair: pair[1].st_ctime_ns):
            if (match := _PART.fullmatch(path.name)) and match[1] not in self._entries:
                self._enter(match[1], _PartFile(path, _space(status), None, (match[1],)))
            else:
                self._leftovers.append(path)

    def limit(self, size: int) -> None:
        """Keep to this many bytes from now on, beyond those that are pinned."""
        self._limit = size
        self._trim()

    @property
    def idle_space(self) -> int:
        return self._idle_bytes.total()

    def idle(self, *, unattributed: bool = False) -> dict[str, tuple[str, ...]]:
        """The files that nobody uses, each with the parts that it is made of."""
        groups = [self._idle.get(None, {})] if unattributed else self._idle.values()
        return {name: entry.made_of for group in groups for name, entry in group.items()}

    def reconcile(self, names: Iterable[str], tenants: Mapping[str, str]) -> None:
        """`tenants` has the parts that the fleet still keeps. Delete these files if they hold any other."""
        for name in names:
            if (entry := self._entries.get(name)) is None or entry.pins:
                continue
            if not all(part in tenants for part in entry.made_of):
                self._evict(name)
            elif entry.tenant is None:
                self._mark_used(name, entry)
                entry.tenant = tenants[entry.made_of[-1]]
                self._mark_idle(name, entry)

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
        """The name for a new file of up to `size` bytes, which is removed unless it is `put`."""
        await self.space.make_room(size)
        path = self.folder / f"draft.{secrets.token_hex(8)}"
        await in_thread(self.folder.mkdir, 0o700, True, True)
        try:
            yield path
        finally:
            await in_thread(_unlink, path)

    async def withdraw(self, name: str, target: Path) -> bool:
        """Move a file out, if it is here and nobody uses it."""
        if (entry := self._entries.get(name)) is None or entry.pins:
            return False
        self._forget(name)
        with contextlib.suppress(FileNotFoundError):
            await in_thread(entry.path.rename, target)
            return True
        return False

    def _enter(self, name: str, entry: _PartFile) -> None:
        self._entries[name] = entry
        self._mark_idle(name, entry)

    def _mark_idle(self, name: str, entry: _PartFile) -> None:
        if self._entries.get(name) is entry:
            self._idle.setdefault(entry.tenant, {})[name] = entry
            self._idle_bytes[entry.tenant] += entry.space

    def _mark_used(self, name: str, entry: _PartFile) -> None:
        if (group := self._idle.get(entry.tenant, {})).get(name) is entry:
            del group[name]
            self._idle_bytes[entry.tenant] -= entry.space

    def _forget(self, name: str) -> _PartFile:
        entry = self._entries.pop(name)
        self._mark_used(name, entry)
        for source in entry.sources:
            self._hashed.pop(source, None)
        return entry

    def _evict(self, name: str) -> None:
        removal = start_in_bulk_thread(_unlink, self._forget(name).path)
        self._removals.add(removal)
        removal.add_done_callback(self._removals.discard)

    def _trim(self) -> None:
        if self._limit is not None:
            self._keep_only(self._limit)

    def _keep_only(self, size: int) -> None:
        while self.idle_space > max(size, 0):
            [(tenant, _)] = self._idle_bytes.most_common(1)
            self._evict(next(iter(self._idle[tenant])))

    async def _shrink(self, size: int) -> bool:
        self._keep_only((before := self.idle_space) - size)
        await self.settle()
        return before > 0


class Pins:
    """The files that one user needs. They stay until it releases them.

    `tenant` is for those that no snapshot will list, and whose tenant the ledger therefore cannot tell.
    """

    def __init__(self, parts: PartCache, tenant: str | None = None) -> None:
        self.parts, self._tenant = parts, tenant
        self._held: dict[str, _PartFile] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._held

    def path(self, name: str) -> Path:
        return self._held[name].path

    def space(self, name: str) -> int:
        return self._held[name].space

    def share(self, names: Iterable[str]) -> "Pins":
        """Pin some of these files for another user."""
        other = Pins(self.parts)
        for name, entry in [(name, self._held[name]) for name in names]:
            other._pin(name, entry)
        return other

    def release(self, *, keep: Iterable[str] = ()) -> None:
        for name in self._held.keys() - set(keep):
            entry = self._held.pop(name)
            entry.pins -= 1
            if not entry.pins:
                self.parts._mark_idle(name, entry)
        self.parts._trim()

    async def find(self, name: str) -> bool:
        """Pin a file if it is here and sound."""
        if (entry := self.parts._entries.get(name)) is None:
            return False
        self._pin(name, entry)
        async with self.parts.lock(entry):
            stamp = await in_thread(_stamp_if_there, entry.path)
            if stamp and (stamp == entry.stamp or await in_bulk_thread(_has_digest, entry.path, name)):
                entry.stamp = stamp
                return True
        if self.parts._entries.get(name) is entry:
            self.parts._evict(name)
        if self._held.get(name) is entry:
            del self._held[name]
        return False

    async def put(self, name: str, draft: Path, *, made_of: Iterable[Part] = ()) -> None:
        """Keep and pin a finished draft: a part, or a file that is derived from parts and goes with them."""
        await uncancellable(self._put(name, draft, tuple(part.sha256 for part in made_of) or (name,)))

    async def add(self, source: Path, *, shared: bool = False) -> Part:
        """Make a part of a file that will never change. A shared one is hashed only the first time."""
        stamp = _stamp(await in_thread(source.stat))
        async with self.parts.lock(stamp):
            name = self.parts._hashed.get(stamp)
            if not (name and await self.find(name)):
                async with self.parts.draft() as draft:
                    await in_bulk_thread(sparse.link_or_copy, source, draft)
                    name = await in_bulk_thread(sparse.digest, draft)
                    await self.put(name, draft)
                if shared:
                    self.parts._hashed[stamp] = name
                    self._held[name].sources.add(stamp)
        return Part(sha256=name, size=stamp[2], shared=shared)

    async def _put(self, name: str, draft: Path, made_of: tuple[str, ...]) -> None:
        async with self.parts.lock(("put", name)):
            if not await self.find(name):
                path = draft.with_name(name + draft.suffix)
                status = await in_thread(lambda: draft.rename(path).stat())
                entry = _PartFile(path, _space(status), _stamp(status), made_of)
                self.parts._enter(name, entry)
                self._pin(name, entry)

    def _pin(self, name: str, entry: _PartFile) -> None:
        if self._held.get(name) is not entry:
            self._held[name] = entry
            self.parts._mark_used(name, entry)
            entry.pins += 1
            if self._tenant and not entry.tenant:
                entry.tenant = self._tenant


def _has_digest(path: Path, sha256: str) -> bool:
    try:
        return sparse.digest(path) == sha256
    except OSError:
        return False


def _space(status: os.stat_result) -> int:
    return max(status.st_blocks * 512, _LEAST)


def _stamp(status: os.stat_result) -> _Stamp:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _stamp_if_there(path: Path) -> _Stamp | None:
    try:
        return _stamp(path.stat())
    except FileNotFoundError:
        return None


def _unlink(*paths: Path) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()

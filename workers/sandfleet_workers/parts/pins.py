"""The parts that one user of the cache needs."""

from collections.abc import Iterable
from pathlib import Path
from typing import Self

from sandfleet_store.chunks.names import FLEET
from sandfleet_store.runtime.aio import in_bulk_thread, in_thread, uncancellable
from sandfleet_workers.parts.cache import CachedPart, CacheKey, PartCache, stamp_of
from sandfleet_workers.parts.lazy_file import LazyFile
from sandfleet_workers.parts.part import Part
from sandfleet_workers.vm.formats import sparse


class Pins:
    """Files by name, which stay until they are released. All that are not shared are `tenant`'s."""

    def __init__(self, parts: PartCache, tenant: str) -> None:
        self.parts, self.tenant = parts, tenant
        self._held: dict[str, CachedPart | LazyFile] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __contains__(self, name: str) -> bool:
        return name in self._held

    def key(self, name: str, *, shared: bool = False) -> CacheKey:
        return CacheKey(FLEET if shared else self.tenant, name)

    def source(self, name: str) -> Path | LazyFile:
        held = self._held[name]
        return held if isinstance(held, LazyFile) else held.path

    def path(self, name: str) -> Path:
        """Of one that is whole on this host."""
        path = self.source(name)
        assert isinstance(path, Path)
        return path

    def share(self, names: Iterable[str]) -> "Pins":
        """Pin some of these files for another user."""
        other = Pins(self.parts, self.tenant)
        other._held = {name: self._held[name] for name in names}
        for held in other._held.values():
            if isinstance(held, CachedPart):
                self.parts.pin(held)
        return other

    def release(self, *, keep: Iterable[str] = ()) -> None:
        for name in self._held.keys() - set(keep):
            self._let_go(self._held.pop(name))

    def hold_lazy(self, file: LazyFile) -> None:
        old, self._held[file.part.sha256] = self._held.get(file.part.sha256), file
        self._let_go(old)

    async def find(self, name: str, *, shared: bool = False) -> bool:
        """Pin a file if it is whole here, and sound."""
        if file := await self.parts.find(self.key(name, shared=shared)):
            self._hold(file)
        return bool(file)

    async def is_unchanged(self, name: str) -> bool:
        """False also for a lazy file that has met damage, as the part may have been stored anew since."""
        held = self._held[name]
        return not held.is_damaged if isinstance(held, LazyFile) else await self.parts.verify(held)

    async def put(
        self, name: str, draft: Path, *, shared: bool = False, made_of: Iterable[Part] = ()
    ) -> None:
        """Keep and pin a finished draft: a part, or a file that is derived from parts and goes with them."""
        key = self.key(name, shared=shared)
        sources = tuple(self.key(part.sha256, shared=part.shared) for part in made_of) or (key,)

        async def adopt() -> None:
            self._hold(await self.parts.adopt(key, draft, sources))

        await uncancellable(adopt())

    async def add(self, source: Path, *, shared: bool = False, lasting: bool = False) -> Part:
        """Make a part of a file that will never change. A shared or `lasting` one is hashed only once."""
        stamp = stamp_of(await in_thread(source.stat))
        async with self.parts.lock(stamp):
            name = self.parts.hashed.get(stamp) or await in_bulk_thread(sparse.digest, source)
            if not await self.find(name, shared=shared):
                async with self.parts.draft() as draft:
                    await in_bulk_thread(sparse.link_or_copy, source, draft)
                    await self.put(name, draft, shared=shared)
            if (shared or lasting) and isinstance(held := self._held[name], CachedPart):
                self.parts.hashed[stamp] = name
                held.sources.add(stamp)
        return Part(sha256=name, size=stamp[2], shared=shared)

    async def identify(self, source: Path, *, shared: bool = False) -> Part:
        """Hash a file that will never change, once for this and for `add`, and leave it where it is."""
        stamp = stamp_of(await in_thread(source.stat))
        async with self.parts.lock(stamp):
            name = self.parts.hashed.get(stamp) or await in_bulk_thread(sparse.digest, source)
            self.parts.hashed[stamp] = name
        return Part(sha256=name, size=stamp[2], shared=shared)

    async def recognize(self, source: Path, part: Part) -> None:
        """Spare `add` the hashing of a file that is known to be that part."""
        self.parts.hashed[stamp_of(await in_thread(source.stat))] = part.sha256

    def _hold(self, pinned: CachedPart) -> None:
        old, self._held[pinned.key.name] = self._held.get(pinned.key.name), pinned
        self._let_go(old)

    def _let_go(self, held: CachedPart | LazyFile | None) -> None:
        if isinstance(held, CachedPart):
            self.parts.unpin(held)

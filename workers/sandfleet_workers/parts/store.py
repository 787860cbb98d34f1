"""Uploads parts and fetches them, moving only the chunks that the other side lacks."""

import hashlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from sandfleet.errors import NotFound
from sandfleet.models.spec.units import MIB
from sandfleet_store.backends import Backends
from sandfleet_store.chunks.chunk_list import Piece
from sandfleet_store.chunks.cutting import LARGEST
from sandfleet_store.chunks.names import FLEET
from sandfleet_store.chunks.reader import ChunkDamaged
from sandfleet_store.chunks.store import AT_ONCE, ChunkStore, Fill
from sandfleet_store.ledger.storage.parts import NewPart, PartRecord
from sandfleet_store.objects import Corrupt
from sandfleet_store.runtime.aio import for_each_concurrently, in_bulk_thread, in_thread
from sandfleet_workers.parts import codec
from sandfleet_workers.parts.cache import CacheKey, PartCache
from sandfleet_workers.parts.lazy_file import LazyFile
from sandfleet_workers.parts.local_chunks import LocalChunks
from sandfleet_workers.parts.part import Part, PartDamaged
from sandfleet_workers.parts.pins import Pins

T = TypeVar("T")

_REPAIRS = 3  # the list, then the packs that it names, then the check


class PartStore:
    """An outage of the store or the ledger comes through as it is, and the call can be made again.

    A part's record has a name in its owner's namespace. One from release 0.1.0 has the part's own hash.
    `role` is what errors call the part.
    """

    def __init__(self, cache: PartCache, chunks: ChunkStore, *, lazy: bool = True) -> None:
        """Without `lazy`, for a VMM that needs plain files, `open` fetches them whole."""
        self.cache, self._chunks, self._catalog, self.lazy = cache, chunks, chunks.catalog, lazy
        self.renew_every = chunks.renew_every  # a part that no snapshot lists must be uploaded so often
        self._local = LocalChunks(cache)
        self._open: WeakValueDictionary[tuple[str, str], LazyFile] = WeakValueDictionary()

    async def upload(self, pins: Pins, role: str, part: Part, *, cached: bool = False) -> str:
        """Store a part that `pins` has, and return the name of its record. `cached` is for a build's step."""
        async with self._whole_on_demand(pins, role, part) as source:
            is_here = isinstance(pins.source(part.sha256), Path)
            return await self._upload(pins, role, part, source, cached=cached, mend=is_here)

    async def upload_file(self, tenant: str, role: str, part: Part, path: Path) -> str:
        """Like `upload`, for a file that is not to stay in the cache."""

        async def source() -> Path:
            return path

        return await self._upload(Pins(self.cache, tenant), role, part, source, cached=False, mend=True)

    async def upload_pieces(
        self, tenant: str, descriptor: int, pieces: Sequence[Piece], here: Collection[Piece], fill: Fill
    ) -> tuple[Part, str]:
        """Store a file that is whole only in the pieces that are `here`. Those stay in the cache.

        Returns the part, and the name of its record.
        """
        size = os.fstat(descriptor).st_size
        part = Part(
            sha256=hashlib.sha256(repr((size, *map(tuple, pieces))).encode()).hexdigest(),
            size=size,
            listed=True,
        )
        name, _ = await self._names(CacheKey(tenant, part.sha256))
        while True:
            chunks = await self._chunks.upload_pieces(descriptor, pieces, tenant, fill)
            found = await self._catalog.find(name, check_packs=True)
            if (found and not found.damaged) or await self._chunks.put_list(NewPart(name, tenant), chunks):
                break
        for numbers in chunks.by_pack(number for number, piece in enumerate(pieces) if piece in here):
            some = [chunks[number] for number in numbers]
            contents = [await in_bulk_thread(os.pread, descriptor, each.size, each.offset) for each in some]
            await self._local.keep(tenant, some, contents)
        return part, name

    async def fetch(self, pins: Pins, role: str, part: Part) -> Path:
        """Pin the whole of a part."""
        async with self.cache.lock(("fetch", pins.key(part.sha256, shared=part.shared))):
            if not await pins.find(part.sha256, shared=part.shared):
                await self._read_object(pins, role, part, partial(self._fetch, pins, role, part))
        return pins.path(part.sha256)

    async def open(self, pins: Pins, role: str, part: Part) -> Path | LazyFile:
        """Pin a part that a VM will read as a drive. Its bytes may then still be in the store."""

        async def open_lazily(record: PartRecord) -> LazyFile | None:
            return await self._lazy_file(pins, role, part, record) if record.is_list else None

        is_wanted = part.listed or (self.lazy and not await pins.find(part.sha256, shared=part.shared))
        if is_wanted and (file := await self._read_object(pins, role, part, open_lazily)):
            pins.hold_lazy(file)
            return file
        return await self.fetch(pins, role, part)

    async def lend(self, role: str, part: Part, path: Path) -> None:
        """Take the chunks of a shared part, which is stored, from this file for as long as it exists."""

        async def lend(record: PartRecord) -> None:
            if record.is_list:
                self._local.lend(path, (await self._chunks.open(record)).chunks)

        await self._read_object(Pins(self.cache, FLEET), role, part, lend)

    async def repair(self, part: Part, path: Path) -> None:
        """Read all of a shared part from the store, and upload from this file whatever cannot be read."""
        pins, (name, _) = Pins(self.cache, FLEET), await self._names(CacheKey(FLEET, part.sha256))
        for _ in range(_REPAIRS):
            if not (record := await self._catalog.find(name)) or await self._is_readable(part, record):
                return
            await self._catalog.report_damage(name, record.object)
            await self._put(pins, part, path, NewPart(name, FLEET))
        raise Corrupt(f"the object store does not give back part {part.sha256} as it was written")

    async def _is_readable(self, part: Part, record: PartRecord) -> bool:
        """Every pack is tried, so that all the damaged ones are reported."""
        damage: list[ChunkDamaged] = []

        async def read(numbers: list[int]) -> None:
            try:
                await reader.read([reader.chunks[number] for number in numbers])
            except ChunkDamaged as error:
                damage.append(error)

        try:
            if record.is_list:
                reader = await self._chunks.open(record)
                await for_each_concurrently(AT_ONCE, read, reader.chunks.by_pack(range(len(reader.chunks))))
            else:
                async with self.cache.draft() as draft:
                    await self._expand(part, record, draft)
        except (NotFound, Corrupt, ValueError):
            return False
        return not damage

    async def needed(self, keys: Collection[CacheKey]) -> set[CacheKey]:
        """Those of these parts and packs that the fleet still keeps."""
        names = {key: await self._names(key) for key in keys}
        kept = await self._catalog.needed({name for both in names.values() for name in both})
        return {key for key, both in names.items() if not kept.isdisjoint(both)}

    @property
    def changes(self) -> int:
        """It grows whenever `local_records` may have changed."""
        return self.cache.changes + self._local.loans

    async def local_records(self, most: int) -> list[str]:
        """The names of the whole parts that are here, and of the packs of which any chunk is.

        Those of the `most` newest files, and then stock. No name is one that two tenants could both have.
        """
        keys = [file.key for file in self.cache.newest(most)]
        namespaces = {owner: await self._chunks.namespace(owner) for owner in {key.owner for key in keys}}

        def names() -> list[str]:
            own = [key.name if key.is_pack else namespaces[key.owner].part(key.name) for key in keys]
            return own + self._local.lent_packs()

        return await in_thread(names)

    async def _names(self, key: CacheKey) -> tuple[str, str]:
        """The name of a new part, and then what release 0.1.0 called it, or the name of a pack."""
        return (await self._chunks.namespace(key.owner)).part(key.name), key.name

    async def _upload(
        self,
        pins: Pins,
        role: str,
        part: Part,
        source: Callable[[], Awaitable[Path]],
        *,
        cached: bool,
        mend: bool,
    ) -> str:
        """With `mend`, a stored copy that is known to be damaged is replaced."""
        key = pins.key(part.sha256, shared=part.shared)
        name, old_name = await self._names(key)
        new = NewPart(name, key.owner, cached)
        async with self.cache.lock(("upload", key)):
            while True:
                found = await self._catalog.find(
                    name, *[] if cached else [old_name], cached=cached, check_packs=mend
                )
                is_own = found and (found.name == name or _is_owned(found, key.owner))
                if found and is_own and not (mend and found.damaged):
                    return found.name
                try:
                    if await self._put(pins, part, await source(), new):
                        return name
                except ValueError as error:
                    raise PartDamaged(role, part.sha256, error) from error

    async def _put(self, pins: Pins, part: Part, path: Path, new: NewPart) -> bool:
        if part.size <= LARGEST:  # a list and a pack would double the requests, and share nothing
            return await self._chunks.put(new, partial(codec.compress, path, part.sha256, new.name))
        chunks = await self._chunks.upload_chunks(path, new.tenant)
        if (
            part.sha256 in pins
            and pins.source(part.sha256) == path
            and not await pins.is_unchanged(part.sha256)
        ):
            raise ValueError("its file on this host has changed")
        return await self._chunks.put_list(new, chunks)

    @asynccontextmanager
    async def _whole_on_demand(
        self, pins: Pins, role: str, part: Part
    ) -> AsyncIterator[Callable[[], Awaitable[Path]]]:
        """A lazy part that the fleet has dropped can be stored again, if all its chunks are still here."""
        if isinstance(source := pins.source(part.sha256), Path):

            async def path() -> Path:
                return source

            yield path
            return
        async with self.cache.draft() as draft:

            async def copy() -> Path:
                await source.copy_to(draft)
                return draft

            yield copy

    async def _read_object(
        self, pins: Pins, role: str, part: Part, read: Callable[[PartRecord], Awaitable[T]]
    ) -> T:
        names = await self._names(pins.key(part.sha256, shared=part.shared))
        record = await self._catalog.find(*names)
        while record:
            try:
                return await read(record)
            except NotFound as error:
                key, record = record.object, await self._catalog.find(*names)
                if record and record.object == key:  # or a key rotation has moved it
                    self.cache.metrics.damaged.inc()
                    await self._catalog.report_damage(record.name, key, missing=True)
                    raise PartDamaged(role, part.sha256, f"{self._uri(record)} is missing") from error
            except (ValueError, Corrupt) as error:
                self.cache.metrics.damaged.inc()
                await self._catalog.report_damage(record.name, record.object)
                raise PartDamaged(role, part.sha256, f"{self._uri(record)}: {error}") from error
        raise PartDamaged(role, part.sha256, "the fleet has no record of it")

    def _uri(self, record: PartRecord) -> str:
        return self._chunks.objects.uri(record.object)

    async def _lazy_file(self, pins: Pins, role: str, part: Part, record: PartRecord) -> LazyFile:
        """One for all who read it at the same time."""
        key = pins.key(part.sha256, shared=part.shared).owner, record.object
        async with self.cache.lock(("open", key)):
            if (file := self._open.get(key)) is None or file.is_damaged:
                reader = await self._chunks.open(record)
                file = LazyFile(part, role, record.name, key[0], reader, self._local, self._chunks)
                self._open[key] = file
        return file

    async def _fetch(self, pins: Pins, role: str, part: Part, record: PartRecord) -> None:
        file = await self._lazy_file(pins, role, part, record) if record.is_list else None
        async with self.cache.draft(file.chunks.data_size if file else 0) as draft:
            await (file.copy_to(draft) if file else self._expand(part, record, draft))
            await pins.put(part.sha256, draft, shared=part.shared)

    async def _expand(self, part: Part, record: PartRecord, target: Path) -> None:
        async with self.cache.draft() as stored:
            with await in_thread(stored.open, "xb") as file:
                async with aclosing(self._chunks.objects.read(record.object)) as chunks:
                    async for chunk in chunks:
                        await in_thread(file.write, chunk)
            keyring = await self._chunks.keyring()
            await in_bulk_thread(codec.expand, stored, target, part.sha256, part.size, record.name, keyring)


def open_part_store(cache: PartCache, backends: Backends) -> PartStore:
    settings, catalog = backends.settings, backends.ledger.parts
    cache.limit(settings.snapshot_cache * MIB)
    chunks = ChunkStore(
        backends.store, catalog, backends.keys.load, settings.keep_parts, cache.space.make_room
    )
    return PartStore(cache, chunks)


def _is_owned(old: PartRecord, owner: str) -> bool:
    """Whether a part that release 0.1.0 stored may stand for a new one with the same content."""
    return old.payer == owner if owner else old.shared

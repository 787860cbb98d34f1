"""Uploads the chunks of a file that its owner does not have yet, and opens stored files."""

import asyncio
import hashlib
import io
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from ..ledger.storage.parts import NewPart, PartCatalog, PartRecord
from ..objects import ObjectStore
from ..runtime.aio import background, for_each_concurrently, in_bulk_thread
from ..runtime.retries import repeat_forever
from ..secrets.cipher import Decrypting, Encrypting
from ..secrets.keys import Keyring
from . import pack
from .chunk_list import ChunkList, Pack, Piece
from .cutting import cut
from .names import FLEET, Namespace
from .reader import ChunkReader

AT_ONCE = 4
"""Packs of one file, in either direction."""

_AT_ONCE_IN_ALL = 8  # each is in memory
# A pack stays whole while any file needs one of its chunks. A file that needs less than this share of a
# tenant's pack stores those chunks again, so at least that much of what a tenant pays for is in use.
_LEAST_SHARE = 1 / 4

_Places = dict[bytes, tuple[Pack, int]]
Fill = Callable[[Sequence[Piece]], Awaitable[None]]


class ChunkStore:
    """An outage of the store or the ledger comes through as it is, and the call can be made again."""

    def __init__(
        self,
        store: ObjectStore,
        catalog: PartCatalog,
        keyring: Callable[[], Awaitable[Keyring]],
        keep_parts: float,
        make_room: Callable[[int], Awaitable[None]],
    ) -> None:
        """`make_room` is for a store that is a folder on this host."""
        self.objects, self.catalog, self.keyring, self._make_room = store, catalog, keyring, make_room
        self.renew_every = keep_parts / 3  # so that what no snapshot lists yet is not collected
        self.transfers = asyncio.Semaphore(_AT_ONCE_IN_ALL)
        self._first_keyring: Keyring | None = None
        self._uploading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def namespace(self, owner: str) -> Namespace:
        self._first_keyring = self._first_keyring or await self.keyring()
        return Namespace(self._first_keyring, owner)

    async def upload_chunks(self, path: Path, owner: str) -> ChunkList:
        """Raises ValueError if the file changes meanwhile. `put_list` must follow soon."""
        with path.open("rb", buffering=0) as file:
            return await self.upload_pieces(
                file.fileno(), await in_bulk_thread(pieces_of, file.fileno()), owner
            )

    async def upload_pieces(
        self, descriptor: int, pieces: Sequence[Piece], owner: str, fill: Fill | None = None
    ) -> ChunkList:
        """For a file that is cut already. It may lack the bytes of pieces, if `fill` can write those."""
        places: _Places = {}

        async def renew() -> None:
            await asyncio.sleep(self.renew_every)
            await self.catalog.keep({each.name for each, _ in places.values()})

        missing = {piece.digest: piece for piece in pieces}
        for each in dict.fromkeys((FLEET, owner)):
            places |= await self._locate(missing, each)
            missing = {digest: piece for digest, piece in missing.items() if digest not in places}
        async with background(repeat_forever("keeping packs", renew, longest_pause=self.renew_every)):
            if fill:
                await fill(list(missing.values()))
            upload = partial(self._upload_pack, descriptor, owner, places)
            await for_each_concurrently(AT_ONCE, upload, pack.group(missing.values()))
        return ChunkList.of(os.fstat(descriptor).st_size, pieces, places)

    async def put_list(self, part: NewPart, chunks: ChunkList) -> bool:
        """False if one of its packs has been collected since, or as for `put`."""

        def encrypt(keyring: Keyring) -> bytes:
            writer = Encrypting(stored := io.BytesIO(), keyring, part.name)
            writer.write(chunks.stored)
            writer.end_piece()
            return stored.getvalue()

        return await self.put(replace(part, packs=[each.name for each in chunks.packs]), encrypt)

    async def put(self, part: NewPart, encrypt: Callable[[Keyring], bytes]) -> bool:
        """Store one object as a part. False if another came first, or the key was retired meanwhile."""
        keyring = await self.keyring()
        stored = await in_bulk_thread(encrypt, keyring)
        await self._make_room(len(stored))
        key = await self.catalog.begin(part.name)
        await self.objects.put_bytes(key, stored)
        if await self.catalog.complete(part, key, len(stored), keyring.newest):
            return True
        await self.objects.delete(key)
        return False

    async def open(self, part: PartRecord) -> ChunkReader:
        """Raises NotFound, Corrupt or ValueError for a list that is missing or damaged."""
        stored, keyring = await self.objects.get_bytes(part.object), await self.keyring()
        plain = Decrypting(io.BytesIO(stored), keyring, part.name)
        chunks = ChunkList(await in_bulk_thread(b"".join, iter(plain.read, b"")))
        await (reader := ChunkReader(chunks, self.objects, self.catalog, self.keyring)).ready()
        return reader

    async def _locate(self, digests: Collection[bytes], owner: str) -> _Places:
        namespace = await self.namespace(owner)
        found = await self.catalog.locate(await in_bulk_thread(lambda: list(map(namespace.chunk, digests))))
        used = Counter(place.pack for place in found if place)
        return {
            digest: (Pack(place.pack, place.slots, owner == FLEET), place.slot)
            for digest, place in zip(digests, found, strict=True)
            if place and (owner == FLEET or used[place.pack] >= place.slots * _LEAST_SHARE)
        }

    async def _upload_pack(self, descriptor: int, owner: str, places: _Places, pieces: list[Piece]) -> None:
        namespace, digests = await self.namespace(owner), [piece.digest for piece in pieces]
        new = NewPart(namespace.pack(digests), owner, chunks=list(map(namespace.chunk, digests)))
        async with self._uploading.setdefault(new.name, asyncio.Lock()), self.transfers:
            while not (found := await self.catalog.find(new.name)) or found.damaged:
                if await self.put(new, partial(pack.write, _verified(descriptor, pieces), name=new.name)):
                    break
        stored = Pack(new.name, len(pieces), owner == FLEET)
        places |= {digest: (stored, slot) for slot, digest in enumerate(digests)}


def pieces_of(descriptor: int, start: int = 0, end: int | None = None) -> list[Piece]:
    return [
        Piece(offset, len(data), hashlib.sha256(data).digest())
        for offset, data in cut(descriptor, start, end)
    ]


def _verified(descriptor: int, pieces: Sequence[Piece]) -> Iterator[bytes]:
    for piece in pieces:
        if hashlib.sha256(data := os.pread(descriptor, piece.size, piece.offset)).digest() != piece.digest:
            raise ValueError("its file on this host has changed")
        yield data

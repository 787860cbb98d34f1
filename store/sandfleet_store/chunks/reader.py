"""Fetches the chunks of one stored file."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from sandfleet.errors import NotFound

from ..ledger.storage.parts import PartCatalog
from ..objects import ObjectStore
from ..runtime.aio import in_bulk_thread
from ..secrets.cipher import read_header
from ..secrets.keys import Keyring
from .chunk_list import Chunk, ChunkList, Pack
from .cutting import LARGEST
from .pack import HEAD_SIZE, PackHead

_TRIES = 3
_PAUSE = 0.1


class ChunkDamaged(ValueError):
    def __init__(self, chunk: Chunk, where: str, cause: object) -> None:
        super().__init__(f"chunk {chunk.digest.hex()} in {where}: {cause}")
        self.digest = chunk.digest


class ChunkReader:
    """Once it is `ready`, it needs the ledger again only when an object has moved or is damaged."""

    def __init__(
        self,
        chunks: ChunkList,
        store: ObjectStore,
        catalog: PartCatalog,
        keyring: Callable[[], Awaitable[Keyring]],
    ) -> None:
        self.chunks, self._store, self._catalog, self._load_keyring = chunks, store, catalog, keyring
        self._keyring = Keyring(())
        self._objects: dict[str, str] = {}
        self._heads: dict[str, PackHead] = {}  # by object

    async def ready(self) -> None:
        self._objects = await self._catalog.keep([pack.name for pack in self.chunks.packs])
        self._keyring = await self._load_keyring()

    async def read(self, wanted: Sequence[Chunk]) -> list[bytes]:
        """Verified chunks of one pack. An outage comes through as it is, and damage as ChunkDamaged."""
        pack, tries = wanted[0].pack, 0
        while key := self._objects.get(pack.name):
            try:
                return await self._read(pack, key, wanted)
            except (NotFound, ValueError) as error:
                self._heads.pop(key, None)
                moved = (await self._catalog.keep([pack.name])).get(pack.name, key)  # by a key rotation
                self._objects[pack.name] = moved
                if moved == key and (tries := tries + 1) == _TRIES:
                    await self._catalog.report_damage(pack.name, key, missing=isinstance(error, NotFound))
                    if isinstance(error, ChunkDamaged):
                        raise
                    cause = "it is missing" if isinstance(error, NotFound) else error
                    raise ChunkDamaged(wanted[0], self._store.uri(key), cause) from error
                await asyncio.sleep(_PAUSE * tries)
        raise ChunkDamaged(wanted[0], f"pack {pack.name}", "the fleet has no record of it")

    async def _read(self, pack: Pack, key: str, wanted: Sequence[Chunk]) -> list[bytes]:
        slots = sorted({chunk.slot for chunk in wanted})
        if len(slots) == pack.slots:  # in one request, with its head
            stored = await self._store.read_range(key, 0, HEAD_SIZE + 2 * LARGEST * pack.slots)
            head, spans = await self._head(pack, stored), dict.fromkeys(slots, (memoryview(stored), 0))
        else:
            known = self._heads.get(key)
            head = known or await self._head(pack, await self._store.read_range(key, 0, HEAD_SIZE))
            self._heads[key], spans = head, {}
            for run in _runs(slots):
                start, end = head.span(run[0], run[-1])
                stored = await self._store.read_range(key, start, end - start)
                spans |= dict.fromkeys(run, (memoryview(stored), start))

        def expand(chunk: Chunk) -> bytes:
            try:
                return head.expand(chunk, *spans[chunk.slot])
            except ValueError as error:
                raise ChunkDamaged(chunk, self._store.uri(key), error) from None

        return await in_bulk_thread(lambda: list(map(expand, wanted)))

    async def _head(self, pack: Pack, start: bytes) -> PackHead:
        if read_header(start).generation > self._keyring.newest:
            self._keyring = await self._load_keyring()
        return PackHead(start, self._keyring, pack.name)


def _runs(slots: Sequence[int]) -> list[list[int]]:
    runs: list[list[int]] = []
    for slot in slots:
        if runs and runs[-1][-1] == slot - 1:
            runs[-1].append(slot)
        else:
            runs.append([slot])
    return runs

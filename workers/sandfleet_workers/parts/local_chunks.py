"""The chunks that are on this host: those that it has fetched, and those in its own stock images.

The fetched chunks of a pack are one sparse file in the cache, with room for the largest in each slot. Nothing
records which slots are filled. A chunk is there if the bytes in its place have its hash.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from sandfleet_store.chunks.chunk_list import Chunk, ChunkList, Pack
from sandfleet_store.chunks.cutting import LARGEST
from sandfleet_store.chunks.names import FLEET
from sandfleet_store.runtime.aio import in_bulk_thread
from sandfleet_workers.parts.cache import CacheKey, PartCache, stamp_of
from sandfleet_workers.vm.formats import sparse

UNVERIFIED = 0


class LocalChunks:
    def __init__(self, cache: PartCache) -> None:
        self.cache = cache
        self._lent: dict[bytes, tuple[Path, int]] = {}
        self._lent_packs: dict[Path, list[Pack]] = {}
        self.loans = 0  # so far

    def lend(self, path: Path, chunks: ChunkList) -> None:
        """Read the chunks of a shared file from there for as long as it exists."""
        self._lent = {digest: place for digest, place in self._lent.items() if place[0].exists()}
        self._lent |= {
            (chunk := chunks[number]).digest: (path, chunk.offset) for number in range(len(chunks))
        }
        kept = {each: packs for each, packs in self._lent_packs.items() if each.exists()}
        self._lent_packs, self.loans = kept | {path: chunks.packs}, self.loans + 1

    def lent_packs(self) -> list[str]:
        """The names of the packs whose chunks are read from shared files. Blocks."""
        return [pack.name for path, packs in self._lent_packs.items() if path.exists() for pack in packs]

    def read(self, tenant: str, chunk: Chunk, wanted: range, verified: int) -> tuple[bytes, int] | None:
        """The `wanted` bytes of a chunk that is here and sound, and what to pass as `verified` next time.

        That spares hashing it again while its file is unchanged. Any thread may call this. Blocks.
        """
        for path, offset in self._places(tenant, chunk):
            with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
                # With its name: a newer file can have the same inode and, by a coarse clock, the same time.
                if (stamp := hash((path.name, stamp_of(os.fstat(file.fileno()))))) == verified:
                    if len(data := os.pread(file.fileno(), len(wanted), offset + wanted.start)) == len(
                        wanted
                    ):
                        return data, stamp
                elif (
                    hashlib.sha256(data := os.pread(file.fileno(), chunk.size, offset)).digest()
                    == chunk.digest
                ):
                    return data[wanted.start : wanted.stop], stamp
        return None

    def seems_here(self, tenant: str, chunk: Chunk) -> bool:
        """Without reading it. Blocks."""
        for path, offset in self._places(tenant, chunk):
            with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
                if os.lseek(file.fileno(), offset, os.SEEK_DATA) == offset:
                    return True
        return False

    async def keep(self, tenant: str, chunks: Sequence[Chunk], contents: Sequence[bytes]) -> None:
        """Chunks of one pack. If the disk takes no more, they are fetched again when they are needed."""

        def write(path: Path) -> None:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0) as file:
                for chunk, content in zip(chunks, contents, strict=True):
                    sparse.write_at(file.fileno(), content, chunk.slot * LARGEST)

        with contextlib.suppress(OSError):
            async with self.cache.growing(_key(tenant, chunks[0].pack), sum(map(len, contents))) as path:
                if not self.cache.space.is_almost_full():  # what is left is for guests' own writes
                    await in_bulk_thread(write, path)

    def touch(self, tenant: str, packs: Sequence[Pack]) -> None:
        """Make them the last to be evicted."""
        for pack in packs:
            if file := self.cache.get(_key(tenant, pack)):
                self.cache.pin(file)
                self.cache.unpin(file)

    def _places(self, tenant: str, chunk: Chunk) -> Iterator[tuple[Path, int]]:
        if chunk.pack.shared and (place := self._lent.get(chunk.digest)):
            yield place
        if file := self.cache.get(_key(tenant, chunk.pack)):
            yield file.path, chunk.slot * LARGEST


def _key(tenant: str, pack: Pack) -> CacheKey:
    return CacheKey(FLEET if pack.shared else tenant, pack.name)

"""A stored part that can be read before it is here: each chunk is fetched when it is first needed."""

import asyncio
import contextlib
import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from sandfleet.errors import SandfleetError
from sandfleet_store.chunks.reader import ChunkDamaged, ChunkReader
from sandfleet_store.chunks.store import AT_ONCE, ChunkStore
from sandfleet_store.runtime.aio import background, for_each_concurrently, in_bulk_thread, in_thread
from sandfleet_store.runtime.retries import RetryBackoff, repeat_forever, retry_while_unavailable
from sandfleet_workers.parts.local_chunks import UNVERIFIED, LocalChunks
from sandfleet_workers.parts.part import Part, PartDamaged
from sandfleet_workers.vm.formats import sparse

FILL_AFTER = 30.0  # seconds of use. A short job is spared the rest, and has the link to itself

_MOST_AHEAD = 16  # chunks, for a guest that reads on and on
_LONGEST_ORDER = 2048
_SAVE_ORDER_EVERY = 10.0
_SHARE_OF_CACHE = 1 / 4  # a larger file is not filled, as it would push out what has been read
_YIELD_FOR = 0.05

_Fetch = asyncio.Task[dict[int, bytes]]


class LazyFile:
    """Chunks go by their numbers in its list. An outage makes `read` wait, and never fail."""

    def __init__(
        self,
        part: Part,
        role: str,
        name: str,
        tenant: str,
        reader: ChunkReader,
        local: LocalChunks,
        store: ChunkStore,
    ) -> None:
        """`name` is that of its record."""
        self.part, self.name, self.size, self.chunks = part, name, reader.chunks.size, reader.chunks
        self._role, self._tenant, self._reader, self._local, self._store = role, tenant, reader, local, store
        self._loop, self._metrics = asyncio.get_running_loop(), local.cache.metrics
        self._verified = array("q", [UNVERIFIED]) * len(self.chunks)
        self._fetching: dict[int, _Fetch] = {}
        self._waiting = 0  # reads
        self._next_in_turn, self._ahead = -1, 0
        self._read_order: dict[int, None] = {}
        self._saved = 0  # of that
        self._users = 0
        self.is_damaged = False  # one of its chunks could not be read
        self._upkeep: asyncio.Task[None] | None = None
        self._ending: set[asyncio.Task[None]] = set()

    def read(self, offset: int, size: int) -> Future[bytearray]:
        """Done at once if all is here. It can fail only with PartDamaged. Blocks: call it in a thread."""
        numbers, data = self.chunks.overlapping(offset, offset + size), bytearray(size)
        if len(self._read_order) < _LONGEST_ORDER:
            self._read_order.update(dict.fromkeys(numbers))
        missing = [number for number in numbers if not self._read_here(number, offset, data)]
        self._metrics.count_reads(len(numbers), len(missing))
        if missing:
            return asyncio.run_coroutine_threadsafe(self._stall(missing, offset, data), self._loop)
        (done := Future[bytearray]()).set_result(data)
        return done

    @contextlib.contextmanager
    def in_use(self, *, as_drive: bool = True) -> Iterator[None]:
        """While a VM has it, it is kept in the store. A drive is also filled in the background."""
        self._users += 1
        self._upkeep = self._upkeep or asyncio.create_task(
            self._keep_up() if as_drive else self._keep_stored()
        )
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                upkeep, self._upkeep = self._upkeep, None
                upkeep.cancel()
                self._ending.add(upkeep)
                upkeep.add_done_callback(self._ending.discard)

    async def copy_to(self, target: Path, *, keep_chunks: bool = False) -> None:
        """Make a plain file of it. An outage comes through as it is."""
        with await in_thread(open, target, "wb") as file:
            os.truncate(file.fileno(), self.size)
            await self.deliver(partial(sparse.write_at, file.fileno()), keep_chunks=keep_chunks)

    async def write_into(self, descriptor: int, offset: int) -> None:
        """Through an outage too. Its chunks are kept for the next VM."""
        deliver = partial(
            self.deliver, lambda data, at: sparse.write_at(descriptor, data, offset + at), keep_chunks=True
        )
        await retry_while_unavailable(f"fetching a {self._role}", deliver)

    async def deliver(
        self, write: Callable[[bytes, int], None], *, end: int | None = None, keep_chunks: bool = False
    ) -> None:
        """Give `write` each chunk that begins before `end`, with its offset: in threads, and in any order."""

        def copy_here(numbers: list[int]) -> list[int]:
            missing = []
            for number in numbers:
                chunk = self.chunks[number]
                if found := self._local.read(self._tenant, chunk, range(chunk.size), self._verified[number]):
                    write(found[0], chunk.offset)
                else:
                    missing.append(number)
            self._metrics.count_reads(len(numbers), len(missing))
            return missing

        def write_all(contents: dict[int, bytes]) -> None:
            for number, content in contents.items():
                write(content, self.chunks[number].offset)

        async def copy(numbers: list[int]) -> None:
            if missing := await in_bulk_thread(copy_here, numbers):
                async with self._store.transfers:
                    await in_bulk_thread(write_all, await self._download(missing, keep=keep_chunks))

        wanted = self.chunks.overlapping(0, end or self.size)
        await for_each_concurrently(AT_ONCE, copy, self.chunks.by_pack(wanted))

    def _read_here(self, number: int, offset: int, data: bytearray) -> bool:
        wanted, at = self._overlap(number, offset, len(data))
        if found := self._local.read(self._tenant, self.chunks[number], wanted, self._verified[number]):
            data[at : at + len(wanted)], self._verified[number] = found
        return bool(found)

    def _overlap(self, number: int, offset: int, size: int) -> tuple[range, int]:
        """The bytes of a chunk that a read wants, and where in the read they begin."""
        chunk = self.chunks[number]
        wanted = range(max(offset - chunk.offset, 0), min(offset + size - chunk.offset, chunk.size))
        return wanted, chunk.offset + wanted.start - offset

    async def _stall(self, missing: list[int], offset: int, data: bytearray) -> bytearray:
        with self._metrics.stalled():
            return await self._complete(missing, offset, data)

    async def _complete(self, missing: list[int], offset: int, data: bytearray) -> bytearray:
        self._waiting += 1
        try:
            fetches = self._start(missing)
            await self._read_ahead(missing)
            for number in missing:
                backoff = RetryBackoff(f"reading a stored {self._role}")
                while (content := await self._wait_for(fetches[number], number, backoff)) is None:
                    fetches |= self._start([number])
                wanted, at = self._overlap(number, offset, len(data))
                data[at : at + len(wanted)] = memoryview(content)[wanted.start : wanted.stop]
            return data
        finally:
            self._waiting -= 1

    async def _wait_for(self, fetch: _Fetch, number: int, backoff: RetryBackoff) -> bytes | None:
        """None if it is worth fetching again."""
        try:
            return (await asyncio.shield(fetch))[number]
        except SandfleetError as error:
            await backoff.wait(error)
        except PartDamaged as error:  # a guest is not ended for a chunk that was only fetched along
            if (
                isinstance(cause := error.__cause__, ChunkDamaged)
                and cause.digest == self.chunks[number].digest
            ):
                raise
        return None

    async def _read_ahead(self, missing: list[int]) -> None:
        if missing[0] < self._next_in_turn <= missing[0] + self._ahead + 1:  # they are on their way
            return
        self._ahead = min(2 * self._ahead or 1, _MOST_AHEAD) if missing[0] == self._next_in_turn else 0
        self._next_in_turn = min(missing[-1] + 1 + self._ahead, len(self.chunks))
        if ahead := range(missing[-1] + 1, self._next_in_turn):
            self._start(await self._absent(ahead))

    def _start(self, numbers: Sequence[int]) -> dict[int, _Fetch]:
        """Each fetch is a task of its own, so that it belongs to none of those who wait for it."""
        for group in self.chunks.by_pack(number for number in numbers if number not in self._fetching):
            self._fetching |= dict.fromkeys(group, fetch := asyncio.create_task(self._fetch(group)))
            fetch.add_done_callback(lambda task: task.cancelled() or task.exception())
        return {number: self._fetching[number] for number in numbers}

    async def _fetch(self, numbers: list[int]) -> dict[int, bytes]:
        try:
            return await self._download(numbers, keep=True)
        finally:
            for number in numbers:
                del self._fetching[number]

    async def _download(self, numbers: list[int], *, keep: bool) -> dict[int, bytes]:
        chunks = [self.chunks[number] for number in numbers]
        try:
            contents = await self._reader.read(chunks)
        except ChunkDamaged as error:
            self.is_damaged = True
            self._metrics.damaged.inc()
            raise PartDamaged(self._role, self.part.sha256, error) from error
        self._metrics.fetched_bytes.inc(sum(map(len, contents)))
        if keep:
            await self._local.keep(self._tenant, chunks, contents)
        return dict(zip(numbers, contents, strict=True))

    async def _absent(self, numbers: Iterable[int]) -> list[int]:
        here = self._local.seems_here
        return await in_thread(
            lambda: [each for each in numbers if not here(self._tenant, self.chunks[each])]
        )

    async def _keep_up(self) -> None:
        try:
            async with background(
                self._keep_stored(),
                repeat_forever("fetching ahead", self._fill, longest_pause=FILL_AFTER),
            ):
                while True:
                    await asyncio.sleep(_SAVE_ORDER_EVERY)
                    await self._save_order()
        finally:
            await self._save_order()

    async def _keep_stored(self) -> None:
        await repeat_forever("keeping a part", self._renew, longest_pause=self._store.renew_every)

    async def _renew(self) -> None:
        self._local.touch(self._tenant, self.chunks.packs)
        # Its packs too: a list that takes the place of this one, after damage, may need others.
        await self._store.catalog.keep([self.name, *(pack.name for pack in self.chunks.packs)])
        await asyncio.sleep(self._store.renew_every)

    async def _fill(self) -> None:
        """At once what earlier runs have read, in their order. Later the rest, one pack at a time."""
        cache = self._local.cache
        earlier = await self._store.catalog.read_order(self.name)
        await for_each_concurrently(AT_ONCE, self._prefetch, self.chunks.by_pack(earlier))
        await asyncio.sleep(FILL_AFTER)
        if cache.capacity is None or self.size <= cache.capacity * _SHARE_OF_CACHE:
            for numbers in self.chunks.by_pack(range(len(self.chunks))):
                await self._prefetch(numbers)
        await asyncio.Event().wait()

    async def _prefetch(self, numbers: list[int]) -> None:
        while self._waiting:
            await asyncio.sleep(_YIELD_FOR)
        if self._local.cache.space.spare() > 0 and (absent := await self._absent(numbers)):
            async with self._store.transfers:
                with contextlib.suppress(PartDamaged):  # which matters only if a guest reads it
                    await asyncio.shield(asyncio.gather(*set(self._start(absent).values())))

    async def _save_order(self) -> None:
        if len(order := list(self._read_order)) > self._saved:
            with contextlib.suppress(SandfleetError):  # it only makes later runs quicker
                earlier = await self._store.catalog.read_order(self.name)
                if len(both := [*dict.fromkeys([*earlier, *order])][:_LONGEST_ORDER]) > len(earlier):
                    await self._store.catalog.set_read_order(self.name, both)
                self._saved = len(order)

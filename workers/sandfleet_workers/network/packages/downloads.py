"""Files that never change. Each is fetched once, and all who want it read along as it arrives."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

from sandfleet.models.units import MIB, format_size
from sandfleet_store.runtime.aio import stop

from .errors import PackageDenied, PackageMissing, PackageUnavailable
from .file_cache import CHUNK, Draft, FileCache
from .tasks import off_loop
from .upstreams.client import Upstream, UpstreamResponse

_AT_ONCE = 512
# No reader gets the end of a file before it is verified, so a bad one arrives as a broken download.
_HELD_BACK = 64 * 1024


@dataclass(frozen=True)
class RemoteFile:
    """What an index says of a file."""

    upstream: Upstream
    name: str
    links: tuple[str, ...]  # the first that exists
    digest: tuple[str, str] | None  # hashlib's name of an algorithm, and hex
    size: int | None = None
    version: str | None = None

    @property
    def key(self) -> str:
        # Never the digest alone: whoever can publish a package could name that of a denied one.
        return f"file {self.upstream.key} {self.name} {':'.join(self.digest or self.links)}"


@dataclass(frozen=True)
class SizeLimit:
    size: int
    origin: str

    def check(self, size: int | None) -> None:
        if size is not None and size > self.size:
            raise PackageDenied(f"the file is larger than {self.origin} of {format_size(self.size // MIB)}")


class Download:
    """A file on the disk, whole or growing. It is whole and verified once it has `sha256`."""

    def __init__(self, file: BinaryIO, size: int = 0, sha256: str | None = None) -> None:
        self.file = file
        self.size = size
        self.total = size if sha256 else None
        self.sha256 = sha256
        self.error: Exception | None = None
        self._changed = asyncio.Event()

    def announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _check(self, limit: SizeLimit) -> None:
        if self.error:
            raise self.error
        limit.check(max(self.size, self.total or 0))

    async def wait(self, limit: SizeLimit, *, whole: bool) -> None:
        """Until it is verified, or else until there is something to read."""
        self._check(limit)
        while not self.sha256 and (whole or self.size <= _HELD_BACK):
            await self._changed.wait()
            self._check(limit)

    async def chunks(self, limit: SizeLimit) -> AsyncIterator[bytes]:
        offset = 0
        while True:
            self._check(limit)
            ready = self.size if self.sha256 else self.size - _HELD_BACK
            if offset < ready:
                length = min(CHUNK, ready - offset)
                yield await off_loop(partial(os.pread, self.file.fileno(), length, offset))
                offset += length
            elif self.sha256:
                return
            else:
                await self._changed.wait()


@dataclass
class _Running:
    transfer: Download
    task: "asyncio.Task[None]"
    readers: int = 0


class Downloads:
    def __init__(self, store: FileCache, limit: SizeLimit) -> None:
        self._store = store
        self.limit = limit
        self._running: dict[str, _Running] = {}

    @asynccontextmanager
    async def open(self, file: RemoteFile) -> AsyncIterator[Download]:
        """A download ends when its last reader leaves, so a tenant's own size limit ends it too."""
        key = file.key
        if stored := self._store.open(key):
            with stored:
                yield Download(stored.file, stored.size, stored.facts["sha256"])
            return
        if key not in self._running:
            if len(self._running) >= _AT_ONCE:
                raise PackageUnavailable(f"this worker is fetching {_AT_ONCE} files already; try again")
            draft = self._store.draft()
            transfer = Download(os.fdopen(os.dup(draft.file.fileno()), "rb"))
            task = asyncio.create_task(self._fetch(file, draft, transfer))
            task.add_done_callback(partial(self._end, key, draft, transfer))
            self._running[key] = _Running(transfer, task)
        running = self._running[key]
        running.readers += 1
        try:
            yield running.transfer
        finally:
            running.readers -= 1
            if not running.readers:
                self._forget(key, running.transfer)
                with running.transfer.file:
                    await stop(running.task)

    def has(self, file: RemoteFile) -> bool:
        if stored := self._store.open(file.key):
            stored.file.close()
        return stored is not None

    async def close(self) -> None:
        await asyncio.gather(*(stop(each.task) for each in list(self._running.values())))

    def _forget(self, key: str, transfer: Download) -> None:
        if key in self._running and self._running[key].transfer is transfer:
            del self._running[key]

    def _end(self, key: str, draft: Draft, transfer: Download, task: "asyncio.Task[None]") -> None:
        self._forget(key, transfer)
        error = PackageUnavailable("the worker is stopping") if task.cancelled() else task.exception()
        transfer.error = error if isinstance(error, Exception) else None
        transfer.announce()
        draft.__exit__()

    async def _fetch(self, file: RemoteFile, draft: Draft, transfer: Download) -> None:
        if not file.links:
            raise PackageMissing("the index no longer lists it")
        headers = {"accept": "*/*", "accept-encoding": "identity"}
        for link in file.links[:-1]:
            with suppress(PackageMissing):
                async with file.upstream.get(link, headers) as answer:
                    return await self._receive(file, answer, draft, transfer)
        async with file.upstream.get(file.links[-1], headers) as answer:
            return await self._receive(file, answer, draft, transfer)

    async def _receive(
        self, file: RemoteFile, answer: UpstreamResponse, draft: Draft, transfer: Download
    ) -> None:
        algorithm, expected = file.digest or ("sha256", None)
        hashes = {name: hashlib.new(name, usedforsecurity=False) for name in {"sha256", algorithm}}

        def take(chunk: bytes) -> None:
            draft.write(chunk)
            draft.file.flush()
            for each in hashes.values():
                each.update(chunk)

        if "content-length" in answer.headers and "transfer-encoding" not in answer.headers:
            transfer.total = int(answer.headers["content-length"])
            self.limit.check(transfer.total)
            transfer.announce()
        async for chunk in answer.chunks():
            self.limit.check(draft.size + len(chunk))
            await off_loop(partial(take, chunk))
            transfer.size = draft.size
            transfer.announce()
        if expected and hashes[algorithm].hexdigest() != expected:
            raise PackageDenied(
                f"the file from {file.upstream.title} does not have the {algorithm} in its index"
            )
        sha256 = hashes["sha256"].hexdigest()
        await off_loop(partial(draft.keep, file.key, {"sha256": sha256}))
        transfer.total, transfer.sha256 = transfer.size, sha256

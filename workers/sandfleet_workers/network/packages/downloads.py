"""Files that never change. Each is fetched once, and all requests for it read it as it arrives."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

import structlog

from sandfleet.models.spec.units import MIB, format_size
from sandfleet_store.runtime.aio import stop

from .errors import PackageDenied, PackageMissing, PackageUnavailable
from .file_cache import CHUNK, CacheDraft, FileCache
from .tasks import off_loop
from .upstreams.client import Upstream, UpstreamResponse

log = structlog.get_logger()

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
    title: str = ""  # for messages, where its name says too little
    accept: str = "*/*"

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
        self.task: asyncio.Task[None] | None = None  # that fetches it
        self.readers = 0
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

    async def chunks(self, limit: SizeLimit, part: range | None = None) -> AsyncIterator[bytes]:
        """Only a whole file has parts."""
        offset = part.start if part else 0
        while True:
            self._check(limit)
            ready = part.stop if part else self.size if self.sha256 else self.size - _HELD_BACK
            if offset < ready:
                length = min(CHUNK, ready - offset)
                yield await off_loop(partial(os.pread, self.file.fileno(), length, offset))
                offset += length
            elif self.sha256:
                return
            else:
                await self._changed.wait()


class Downloads:
    def __init__(self, store: FileCache, limit: SizeLimit) -> None:
        self._store = store
        self.limit = limit
        self._running: dict[str, Download] = {}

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
            download = Download(os.fdopen(os.dup(draft.file.fileno()), "rb"))
            download.task = asyncio.create_task(self._fetch(file, draft, download))
            download.task.add_done_callback(partial(self._end, key, draft, download))
            self._running[key] = download
        running = self._running[key]
        assert running.task
        running.readers += 1
        try:
            yield running
        finally:
            running.readers -= 1
            if not running.readers:
                self._forget(key, running)
                with running.file:
                    await stop(running.task)

    @asynccontextmanager
    async def whole(self, file: RemoteFile) -> AsyncIterator[Download]:
        """For a file that the cache reads itself."""
        async with self.open(file) as download:
            await download.wait(self.limit, whole=True)
            yield download

    def add(self, file: RemoteFile, content: bytes) -> None:
        """Store one that was made from another. It waits on the disk."""
        with closing(self._store.draft()) as draft:
            draft.write(content)
            draft.keep(file.key, {"sha256": hashlib.sha256(content).hexdigest()})

    async def close(self) -> None:
        await asyncio.gather(*(stop(each.task) for each in list(self._running.values()) if each.task))

    def _forget(self, key: str, download: Download) -> None:
        if self._running.get(key) is download:
            del self._running[key]

    def _end(self, key: str, draft: CacheDraft, download: Download, task: "asyncio.Task[None]") -> None:
        self._forget(key, download)
        error = PackageUnavailable("the worker is stopping") if task.cancelled() else task.exception()
        download.error = error if isinstance(error, Exception) else None
        download.announce()
        draft.close()

    async def _fetch(self, file: RemoteFile, draft: CacheDraft, download: Download) -> None:
        missing = PackageMissing("the index no longer lists it")
        headers = {"accept": file.accept, "accept-encoding": "identity"}
        for link in file.links:
            try:
                async with file.upstream.get(link, headers) as answer:
                    return await self._receive(file, answer, draft, download)
            except PackageMissing as error:
                missing = error
        raise missing

    async def _receive(
        self, file: RemoteFile, answer: UpstreamResponse, draft: CacheDraft, download: Download
    ) -> None:
        algorithm, expected = file.digest or ("sha256", None)
        hashes = {name: hashlib.new(name, usedforsecurity=False) for name in {"sha256", algorithm}}

        def take(chunk: bytes) -> None:
            draft.write(chunk)
            draft.file.flush()
            for each in hashes.values():
                each.update(chunk)

        if "content-length" in answer.headers and "transfer-encoding" not in answer.headers:
            download.total = int(answer.headers["content-length"])
            self.limit.check(download.total)
            download.announce()
        async for chunk in answer.chunks():
            self.limit.check(draft.size + len(chunk))
            await off_loop(partial(take, chunk))
            download.size = draft.size
            download.announce()
        if expected and (found := hashes[algorithm].hexdigest()) != expected:
            title = file.title or file.name
            log.warning(
                "package has the wrong hash", file=title, host=answer.url.host, expected=expected, found=found
            )
            raise PackageDenied(
                f"{title} from {file.upstream.title} does not have the {algorithm} in its index"
            )
        sha256 = hashes["sha256"].hexdigest()
        await off_loop(partial(draft.keep, file.key, {"sha256": sha256}))
        download.total, download.sha256 = download.size, sha256

"""The asynchronous object store."""

import io
import os
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing
from functools import partial
from pathlib import Path
from threading import Event
from typing import NoReturn

from sandfleet.errors import Forbidden, InvalidRequest
from sandfleet_store.objects import keys
from sandfleet_store.objects.backend import Corrupt, ObjectBackend, ObjectInfo, open_source
from sandfleet_store.objects.buckets import Buckets
from sandfleet_store.objects.threads import StoreThreads


class ObjectStore:
    """Objects by key, in a folder or a bucket. Made by `open_store`.

    Keys are relative paths. One key must not be the folder of another, as `a` is of `a/b`.
    Calls raise `NotFound` for a missing key, `Unavailable` in an outage, `Forbidden` when access
    is denied, `HostError` for a full disk and `Corrupt` for wrong bytes.
    """

    _check_key = staticmethod(keys.check_key)

    def __init__(
        self, base_uri: str, backend: Callable[[], ObjectBackend], threads: StoreThreads, buckets: Buckets
    ):
        self._base_uri = base_uri
        self._backend = backend  # may block, so it is only called in a thread
        self._threads = threads
        self._buckets = buckets

    def uri(self, key: str) -> str:
        self._check_key(key)
        return f"{self._base_uri}/{key}"

    async def put_bytes(self, key: str, data: bytes) -> None:
        self._check_write(key)
        await self._threads.call_stoppable(
            lambda stop: self._backend().put(key, io.BytesIO(data), None, stop)
        )

    async def put_file(self, key: str, path: str | os.PathLike[str], *, sha256: str | None = None) -> None:
        """Store a file. Readers see all of it or none, and none if it does not match `sha256`."""
        self._check_write(key)

        def put(stop: Event) -> None:
            with open_source(Path(path)) as source:
                self._backend().put(key, source, sha256, stop)

        await self._threads.call_stoppable(put)

    async def get_bytes(self, key: str) -> bytes:
        self._check_key(key)
        return await self._threads.call(lambda: b"".join(self._backend().read(key, 0, None)))

    def read(self, key: str, *, offset: int = 0, sha256: str | None = None) -> AsyncGenerator[bytes, None]:
        """Stream an object from `offset`. If it fails `sha256`, `Corrupt` replaces the last chunk.

        `sha256` is that of the whole object, so with it even the bytes before `offset` are fetched.
        """
        self._check_key(key)
        if offset < 0:
            raise InvalidRequest(f"Cannot read {self.uri(key)} from the negative offset {offset}.")

        def chunks() -> Generator[bytes, None, None]:
            position = 0 if sha256 else offset
            for chunk in self._backend().read(key, position, sha256 or None):
                if wanted := chunk[max(offset - position, 0) :]:
                    yield wanted
                position += len(chunk)

        return self._threads.iterate(chunks())

    async def read_range(self, key: str, offset: int, size: int) -> bytes:
        """Up to `size` bytes from `offset` on. Nothing here verifies them."""
        self._check_key(key)
        return (
            await self._threads.call(lambda: self._backend().read_range(key, offset, size)) if size else b""
        )

    async def stat(self, key: str) -> ObjectInfo | None:
        self._check_key(key)
        return await self._threads.call(lambda: self._backend().stat(key))

    async def list(self, prefix: str = "") -> AsyncGenerator[ObjectInfo, None]:
        """Yield, in no set order, the objects whose keys start with `prefix`: `a` matches `ab/c` too."""
        if prefix:
            self._check_key(prefix.removesuffix("/"))
        scan = await self._threads.call(lambda: self._backend().scan(prefix))
        async with aclosing(self._threads.iterate(scan)) as pages:
            async for page in pages:
                for info in page:
                    yield info

    async def delete(self, key: str) -> None:
        """Remove an object if it exists."""
        self._check_write(key)
        await self._threads.call(lambda: self._backend().delete(key))

    async def delete_prefix(self, prefix: str) -> None:
        """Remove all that `list(prefix)` yields. An empty prefix is refused as a likely mistake."""
        self._check_write(prefix.removesuffix("/"))
        await self._threads.call(lambda: self._backend().delete_prefix(prefix))

    async def check(self) -> None:
        """List, write, read and delete a small object, and raise the cause if any of that fails."""
        key, data = f".check-{secrets.token_hex(8)}", secrets.token_bytes(16)
        # Listing comes first, as some servers answer a write to a misspelt bucket by creating it.
        await self._threads.call(lambda: next(self._backend().scan(key), None))
        await self.put_bytes(key, data)
        try:
            if await self.get_bytes(key) != data:
                raise Corrupt(f"{self._base_uri} returns other bytes than it was given.")
        finally:
            await self.delete(key)

    async def abort_stale_uploads(self, older_than: float) -> int:
        """Remove and count unfinished uploads older than this many seconds, as killed processes leave."""
        return await self._threads.call(lambda: self._backend().abort_uploads(time.time() - older_than))

    def foreign(self, bucket: str) -> "ObjectStore":
        """Return a read-only view of a whole bucket. It needs no closing, and ends with this store."""
        keys.check_bucket(bucket)
        backend = partial(self._buckets.backend, bucket, foreign=True)
        return _ForeignBucket(f"s3://{bucket}", backend, self._buckets.threads, self._buckets)

    async def close(self) -> None:
        self._threads.close()
        self._buckets.close()

    def _check_write(self, key: str) -> None:
        self._check_key(key)


class _ForeignBucket(ObjectStore):
    """Somebody else's bucket. Listed keys can be any text, so none is safe to use as a path."""

    _check_key = staticmethod(keys.check_foreign_key)

    async def abort_stale_uploads(self, older_than: float) -> int:
        self._check_write("")

    async def close(self) -> None:
        """Leave the connections to the store that owns them."""

    def _check_write(self, key: str) -> NoReturn:
        raise Forbidden(f"{self._base_uri} is an input bucket, and Sandfleet only reads those.")

"""Bring a job's files, inputs and standard input into its guest."""

import hashlib
import posixpath
from collections.abc import AsyncGenerator
from contextlib import aclosing

from sandfleet._errors import Forbidden, InvalidRequest, NotFound, Unavailable
from sandfleet._spec import S3, UPLOAD, Input, JobSpec
from sandfleet_store.ledger.attempts import Claim
from sandfleet_store.objects import Corrupt, ObjectStore
from sandfleet_store.patience import Outage, patiently

from ..guest import Context, Guest, GuestError

_MOST_OBJECTS = 10_000


async def _once(data: bytes) -> AsyncGenerator[bytes, None]:
    yield data


async def _after(offset: int, chunks: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    """Read from the start all the same, so that the hash covers what the guest got before its suspension."""
    async with aclosing(chunks):
        async for chunk in chunks:
            yield chunk[offset:]
            offset = max(offset - len(chunk), 0)


async def _read(store: ObjectStore, key: str, sha256: str | None = None) -> AsyncGenerator[bytes, None]:
    """Stream an object through any outage of its store."""
    offset, digest, outage = 0, hashlib.sha256(), Outage("reading an input")
    while True:
        try:
            async with aclosing(store.read(key, offset=offset)) as chunks:
                async for chunk in chunks:
                    offset += len(chunk)
                    digest.update(chunk)
                    yield chunk
            break
        except Unavailable as error:
            await outage.wait(error)
    if sha256 and digest.hexdigest() != sha256:
        raise Corrupt(f"{store.uri(key)} is damaged: it does not match its SHA-256")


class Inputs:
    """A job's own mistakes raise GuestError. An upload that the fleet has lost raises something else."""

    def __init__(self, store: ObjectStore, claim: Claim[JobSpec], guest: Guest, context: Context) -> None:
        self._store, self._claim, self._guest, self._context = store, claim, guest, context

    def stdin(self, offset: int = 0) -> AsyncGenerator[bytes, None] | None:
        given = self._claim.spec.stdin
        if given is None:
            return None
        if isinstance(given, str):
            return _once(given.encode()[offset:])
        return _after(offset, self._upload(given.source))

    async def copy_in(self) -> None:
        """`files` come last, so that they can replace a file of an input."""
        for item in self._claim.spec.inputs:
            if item.source.startswith(UPLOAD):
                await self._write(item, item.path, self._upload(item.source))
            else:
                await self._copy_from_s3(item)
        for path, text in self._claim.spec.files.items():
            await self._guest.write_file(self._context, path, _once(text.encode()))

    def _upload(self, source: str) -> AsyncGenerator[bytes, None]:
        sha256 = source.removeprefix(UPLOAD)
        return _read(self._store, self._claim.uploads[sha256], sha256)

    async def _write(self, item: Input, path: str, chunks: AsyncGenerator[bytes, None]) -> None:
        async with aclosing(chunks):
            if item.archive:
                await self._guest.unpack(self._context, path, chunks)
            else:
                mode = 0o755 if item.executable else 0o644
                await self._guest.write_file(self._context, path, chunks, mode=mode)

    async def _copy_from_s3(self, item: Input) -> None:
        name, _, key = item.source.removeprefix(S3).partition("/")
        try:
            bucket = self._store.foreign(name)
            if not item.source.endswith("/"):
                await self._write(item, item.path, _read(bucket, key))
                return
            for found in await patiently("listing an input", lambda: _files_under(bucket, key)):
                path = posixpath.join(item.path, found.removeprefix(key))
                await self._write(item, path, _read(bucket, found))
        except (NotFound, Forbidden, InvalidRequest) as error:
            raise GuestError(f"cannot read the input {item.source}: {error}") from None


async def _files_under(bucket: ObjectStore, prefix: str) -> list[str]:
    keys = []
    async with aclosing(bucket.list(prefix)) as objects:
        async for found in objects:
            if found.key.endswith("/"):  # the marker of a folder
                continue
            if {"", ".", ".."} & set(found.key.removeprefix(prefix).split("/")):
                raise InvalidRequest(f"the key {found.key!r} cannot be a file's path")
            keys.append(found.key)
            if len(keys) > _MOST_OBJECTS:
                raise InvalidRequest(f"it has more than {_MOST_OBJECTS} objects; pack them as an archive")
    if not keys:
        raise NotFound("there is no object under it")
    return keys

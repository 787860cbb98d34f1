"""Take an input into the object store, checked against its hash and its tenant's quota."""

import asyncio
import hashlib
import tempfile
from collections.abc import AsyncIterable
from typing import IO

from sandfleet.errors import HostError, InvalidRequest, SandfleetError
from sandfleet_store.backends import Backends


async def store_upload(
    backends: Backends, tenant: str, expected: str | None, body: AsyncIterable[bytes], declared: int
) -> tuple[str, int]:
    """Return its SHA-256 and its size."""
    uploads, folder = backends.ledger.uploads, backends.settings.home
    if full := await backends.ledger.accounts.stored_quota_error(tenant, declared):
        if not expected or (size := await uploads.keep(tenant, expected)) is None:  # else this is a repeat
            raise full
        return expected, size
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # It has no name, so not even a killed server leaves it behind.
        with tempfile.TemporaryFile(dir=folder) as spool:
            sha256 = await _receive(body, spool)
            if expected not in (None, sha256):
                raise InvalidRequest(f"the upload's SHA-256 is {sha256}, not {expected}")
            name = await uploads.begin(tenant, sha256, size := spool.tell())
            try:
                await backends.store.put_file(name, f"/proc/self/fd/{spool.fileno()}", sha256=sha256)
            except SandfleetError:
                await uploads.give_up(name)  # or each try would take up the quota for a day
                raise
    except OSError as error:
        raise HostError(f"the server cannot keep the upload in {folder}: {error.strerror}") from None
    await uploads.complete(tenant, sha256, name, size)
    return sha256, size


async def _receive(body: AsyncIterable[bytes], spool: IO[bytes]) -> str:
    digest = hashlib.sha256()

    def keep(chunk: bytes) -> None:
        digest.update(chunk)
        spool.write(chunk)

    async for chunk in body:
        await asyncio.to_thread(keep, chunk)
    spool.flush()
    return digest.hexdigest()

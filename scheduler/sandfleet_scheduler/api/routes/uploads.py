"""Inputs on their way to the object store, named by their content."""

import asyncio
import hashlib
import tempfile
from typing import IO, Annotated

from fastapi import APIRouter, Path, Request
from pydantic import Field

from sandfleet.errors import HostError, InvalidRequest, NotFound, SandfleetError
from sandfleet.models.results import ResponseModel
from sandfleet.models.spec import SHA256, UPLOAD
from sandfleet.models.units import MIB

from ..auth import Member, Submitter
from ..services import Services, Shared
from ..streams import BYTES

router = APIRouter(tags=["uploads"])

Hash = Annotated[str, Path(pattern=f"^{SHA256}$", description="Of the upload's bytes, in lower-case hex")]
_BODY = {
    "requestBody": {"required": True, "content": {BYTES: {"schema": {"type": "string", "format": "binary"}}}}
}


class Uploaded(ResponseModel):
    source: str = Field(description="What to write as an input's `source`")
    size: int


class Limits(ResponseModel):
    """In bytes."""

    body: int
    upload: int


@router.get("/limits")
async def get_limits(caller: Member, context: Shared) -> Limits:
    """The largest request and the largest upload that this server takes."""
    return Limits(body=context.settings.max_body * MIB, upload=context.settings.max_upload * MIB)


@router.get("/uploads/{sha256}")
async def get_upload(sha256: Hash, caller: Submitter, context: Shared) -> Uploaded:
    """Whether these bytes are here already. Asking keeps them from being collected."""
    size = await context.ledger.uploads.keep(caller.tenant, sha256)
    if size is None:
        raise NotFound(f"there is no upload {sha256}")
    return Uploaded(source=UPLOAD + sha256, size=size)


@router.put("/uploads/{sha256}", openapi_extra=_BODY)
async def put_upload(sha256: Hash, request: Request, caller: Submitter, context: Shared) -> Uploaded:
    """Store the body, for jobs of this tenant to read."""
    tenant, folder = caller.tenant, context.settings.home
    if full := await context.ledger.accounts.stored_quota_error(
        tenant, int(request.headers.get("content-length", 0))
    ):
        if (size := await context.ledger.uploads.keep(tenant, sha256)) is None:  # else this is a repeat
            raise full
        return Uploaded(source=UPLOAD + sha256, size=size)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # It has no name, so not even a killed server leaves it behind.
        with tempfile.TemporaryFile(dir=folder) as spool:
            found = await _receive(request, spool)
            if found != sha256:
                raise InvalidRequest(f"the upload's SHA-256 is {found}, not {sha256}")
            size = await _store(context, tenant, sha256, spool)
    except OSError as error:
        raise HostError(f"the server cannot keep the upload in {folder}: {error.strerror}") from None
    return Uploaded(source=UPLOAD + sha256, size=size)


async def _store(context: Services, tenant: str, sha256: str, spool: IO[bytes]) -> int:
    uploads, size = context.ledger.uploads, spool.tell()
    name = await uploads.begin(tenant, sha256, size)
    try:
        await context.fleet.store.put_file(name, f"/proc/self/fd/{spool.fileno()}", sha256=sha256)
    except SandfleetError:
        await uploads.give_up(name)  # or each try would take up the quota for a day
        raise
    await uploads.complete(tenant, sha256, name, size)
    return size


async def _receive(request: Request, spool: IO[bytes]) -> str:
    digest = hashlib.sha256()

    def keep(chunk: bytes) -> None:
        digest.update(chunk)
        spool.write(chunk)

    async for chunk in request.stream():
        await asyncio.to_thread(keep, chunk)
    spool.flush()
    return digest.hexdigest()

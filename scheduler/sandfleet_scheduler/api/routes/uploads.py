"""Uploads, which are named by their content, and the limits on them."""

from typing import Annotated

from fastapi import APIRouter, Path, Request
from pydantic import Field

from sandfleet.errors import NotFound
from sandfleet.models.results import ResponseModel
from sandfleet.models.spec.fields import SHA256
from sandfleet.models.spec.inputs import UPLOAD
from sandfleet.models.spec.units import MIB

from ...admission.uploads import store_upload
from ..auth import Member, Submitter
from ..services import Shared
from ..streams import BYTES

router = APIRouter(tags=["uploads"])

Hash = Annotated[str, Path(pattern=f"^{SHA256}$", description="Of the upload's bytes, in lower-case hex")]
_BODY = {
    "requestBody": {"content": {BYTES: {"schema": {"type": "string", "format": "binary"}}}}
}  # may be empty


class Uploaded(ResponseModel):
    source: str = Field(description="What to write as an input's `source`")
    size: int


class Limits(ResponseModel):
    """In bytes."""

    body: int
    upload: int


@router.get("/limits")
async def get_limits(caller: Member, services: Shared) -> Limits:
    """The largest request and the largest upload that this server takes."""
    return Limits(body=services.settings.max_body * MIB, upload=services.settings.max_upload * MIB)


@router.get("/uploads/{sha256}")
async def get_upload(sha256: Hash, caller: Submitter, services: Shared) -> Uploaded:
    """Whether these bytes are here already. Asking keeps them from being collected."""
    size = await services.ledger.uploads.keep(caller.tenant, sha256)
    if size is None:
        raise NotFound(f"there is no upload {sha256}")
    return Uploaded(source=UPLOAD + sha256, size=size)


@router.put("/uploads/{sha256}", openapi_extra=_BODY)
async def put_upload(sha256: Hash, request: Request, caller: Submitter, services: Shared) -> Uploaded:
    """Store the body, for jobs of this tenant to read."""
    declared = int(request.headers.get("content-length", 0))
    _, size = await store_upload(services.backends, caller.tenant, sha256, request.stream(), declared)
    return Uploaded(source=UPLOAD + sha256, size=size)


@router.post("/uploads", openapi_extra=_BODY)
async def stream_upload(request: Request, caller: Submitter, services: Shared) -> Uploaded:
    """Store a body whose hash the caller does not know beforehand."""
    declared = int(request.headers.get("content-length", 0))
    sha256, size = await store_upload(services.backends, caller.tenant, None, request.stream(), declared)
    return Uploaded(source=UPLOAD + sha256, size=size)

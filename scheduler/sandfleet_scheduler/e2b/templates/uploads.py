"""The files of COPY steps. The SDK names each archive by a hash of its own, and sends it without its key."""

import re
import time
from collections.abc import Iterable
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request

from sandfleet.errors import Unauthorized

from ...api.auth import Caller
from ..access import Access
from ..context import Current, Session
from .steps import FILES_HASH

router = APIRouter()

UPLOAD_PATH = re.compile(r"/templates/uploads/([0-9a-f]{64})")
_VALID_FOR = 3600

Hash = Annotated[str, Path(pattern=FILES_HASH)]


def _draft(files_hash: str) -> str:
    """Nobody can check that hash. But a draft is its token's, so no token can plant files for another."""
    return f"e2b-files-{files_hash}"


async def uploads_for(session: Session, hashes: Iterable[str]) -> dict[str, str]:
    """The source of each that was uploaded."""
    drafts = {each: await session.fleet.draft(_draft(each)) for each in set(hashes)}
    return {each: str(draft["source"]) for each, draft in drafts.items() if draft and "source" in draft}


async def check_signature(access: Access, request: Request) -> Caller:
    """The caller who asked for this URL, for as long as their key is valid."""
    files_hash, expires = request.scope["path"].rpartition("/")[2], request.query_params.get("expires", "")
    try:
        caller = await access.check(
            "upload", f"{files_hash}/{expires}", request.query_params.get("signature")
        )
    except Unauthorized:
        caller = None
    if not caller or int(expires) < time.time():
        raise Unauthorized("this upload's URL is not valid, or no longer; start the build again")
    return caller


@router.get("/templates/{template}/files/{files_hash}", status_code=201)
async def get_upload_url(files_hash: Hash, request: Request, session: Current) -> dict[str, Any]:
    assert session.caller.id
    source = (await uploads_for(session, [files_hash])).get(files_hash)
    if present := bool(source and await session.fleet.has_upload(source)):
        await session.fleet.save_draft(_draft(files_hash), {"source": source})  # to last as long as it does
    expires = int(time.time()) + _VALID_FOR
    signature = await session.front.access.token("upload", f"{files_hash}/{expires}", session.caller.id)
    server = session.front.services.addresses.server(request.scope)
    url = f"{server}/templates/uploads/{files_hash}?expires={expires}&signature={signature}"
    return {"present": present, "url": url}


@router.put("/templates/uploads/{files_hash}")
async def upload_files(files_hash: Hash, request: Request, session: Current) -> None:
    """The archive is passed on as it arrives, and only a worker opens it."""
    size = request.headers.get("content-length")
    source = await session.fleet.upload(request.stream(), size=int(size) if size else None)
    await session.fleet.save_draft(_draft(files_hash), {"source": source})

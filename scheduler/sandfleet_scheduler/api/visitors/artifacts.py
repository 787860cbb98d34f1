"""Serve a visit to an artifact link."""

import mimetypes
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import cache
from urllib.parse import quote

from fastapi import Response

from sandfleet.errors import Forbidden, NotFound
from sandfleet_store.records import artifact_key

from ...admission.approvals import check_download
from ..services import Services
from ..streams import BYTES, streamed, wanted_range
from .headers import ISOLATED
from .signed_links import SignedLink
from .visit import Visit

_MEDIA = ("image/", "audio/", "video/")
_PAGES = ("document", "iframe", "frame")


@cache
def _media_types() -> mimetypes.MimeTypes:
    """Python's own table, so that every server gives the same answer."""
    types = mimetypes.MimeTypes()
    for extension in (".log", ".md", ".diff", ".patch", ".jsonl", ".yaml", ".yml"):
        types.add_type("text/plain", extension)
    types.add_type("image/webp", ".webp")
    return types


def presentation(name: str, *, own_origin: bool) -> tuple[str, dict[str, str]]:
    """Its media type and headers. Off its own origin it is a download, which no page can load as a script."""
    media_type, compression = _media_types().guess_type(f"/{name}")
    if not media_type or compression or not (own_origin or media_type.startswith(_MEDIA)):
        media_type = BYTES
    disposition = "inline" if own_origin else "attachment"
    return media_type, ISOLATED | {
        "content-disposition": f"{disposition}; filename*=UTF-8''{quote(name, safe='')}",
        "content-security-policy": "worker-src blob:" if own_origin else "sandbox",
    }


async def serve_artifact(services: Services, visit: Visit) -> None:
    path = visit.scope["path"]
    await visit.admit(path)
    link = SignedLink.verify(await services.backends.keys.load(), path)
    if not link or link.expires_at <= time.time():
        raise visit.reject()
    await visit.accept(link.tenant)
    try:
        response = await _response(services, visit, link)
    except NotFound:
        raise visit.reject() from None
    await response(visit.scope, visit.call.receive, visit.send)


async def _response(services: Services, visit: Visit, link: SignedLink) -> Response:
    method, store, addresses = visit.scope["method"], services.backends.store, services.addresses
    if method not in ("GET", "HEAD"):
        return Response(status_code=405, headers={"allow": "GET, HEAD"})
    key = await _released_key(services, link)
    if not (stored := await store.stat(key)):
        raise visit.reject()
    own_origin, wildcard = addresses.label(visit.origin) == link.label, addresses.wildcard(visit.origin)
    if wildcard and not own_origin and visit.headers.get("sec-fetch-dest") in _PAGES:
        target = f"{wildcard.below(link.label)}{quote(visit.scope['path'])}"
        return Response(status_code=307, headers={"location": target, "cache-control": "no-store"})

    media_type, headers = presentation(link.name, own_origin=own_origin)
    etag, size = f'"{link.sha256}"', stored.size
    unchanged = visit.headers.get("if-range", etag) == etag
    part = wanted_range(visit.headers.get("range", ""), size) if unchanged else None
    if part is not None and not part:
        return Response(status_code=416, headers={"content-range": f"bytes */{size}"})
    headers |= {"accept-ranges": "bytes", "etag": etag, "content-length": str(len(part) if part else size)}
    if part:
        headers["content-range"] = f"bytes {part.start}-{part.stop - 1}/{size}"
    if method == "HEAD":
        chunks = _first(0, store.read(key))
    elif part and len(part) < size:  # checking the hash would mean reading all of the file for each range
        chunks = _first(len(part), store.read(key, offset=part.start))
    else:
        chunks = store.read(key, sha256=link.sha256)
    response = await streamed(chunks, media_type, headers)
    response.status_code = 206 if part else 200
    return response


async def _released_key(services: Services, link: SignedLink) -> str:
    """A visitor is never an approver, whoever made the link."""
    record = await services.records.get(link.tenant, link.job)
    try:
        check_download(record, await services.records.export(record), "visitor", approver=False)
    except Forbidden:
        raise Forbidden("This file has not been approved for release.") from None
    if not (log := record.log(record.attempts)):
        raise NotFound(f"job {record.id} has no artifacts")
    return artifact_key(log.prefix, link.sha256)


async def _first(size: int, chunks: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    async with aclosing(chunks):
        while size > 0 and (chunk := await anext(chunks, b"")):
            yield chunk[:size]
            size -= len(chunk)

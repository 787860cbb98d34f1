"""Downloads and uploads of files, which E2B's SDKs make with plain HTTP."""

import json
import posixpath
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Request, Response

from sandfleet.errors import HostError, InvalidRequest, SandfleetError, TooLarge
from sandfleet.models.guest.files import readable

from ...api.streams import BYTES, INERT, wanted_range
from ..errors import Unsupported
from ..streaming import Streamed
from .bodies import FormReader, inflated, parameter
from .entries import xattrs_of
from .target import Inside, Target

router = APIRouter()

_METADATA = "x-metadata-"
_SMALL_FILE = 64 * 1024  # it can wait in memory, and so be sent again
_ALL_PATHS = 1024 * 1024  # characters, of one form's files


class RangeNotSatisfiable(SandfleetError):
    status = 416


@router.get("/files")
async def download(request: Request, target: Inside, path: str = "") -> Response:
    """Always as an attachment of no type, since a browser must not render it on this origin."""
    async with target.unless_gone():
        place = await target.file_path(path)
        name = quote(readable(posixpath.basename(place)), safe="")
        headers = {"content-disposition": f"attachment; filename*=utf-8''{name}", "accept-ranges": "bytes"}
        offset, length = 0, None
        asked = None if "if-range" in request.headers else request.headers.get("range")
        size = (await target.box.stat(place)).size if asked else 0
        if asked and size and (part := wanted_range(asked, size)) is not None:
            if not part:
                raise RangeNotSatisfiable(f"the range is outside the file, which has {size:,} bytes")
            offset, length = part.start, len(part)
            headers["content-range"] = f"bytes {offset}-{part.stop - 1}/{size}"

    async def content() -> AsyncGenerator[bytes, None]:
        reading = target.box.read_chunks(place, offset=offset, length=length)
        async with target.unless_gone(), aclosing(reading):
            async for chunk in reading:
                yield chunk

    return Streamed(content(), BYTES, headers, status=200 if length is None else 206)


@router.post("/files")
async def upload(request: Request, target: Inside, path: str | None = None) -> Response:
    """A form's files are written one by one, so those before a failure stay."""
    kind, metadata = request.headers.get("content-type", ""), _metadata(request)
    body = _decoded(request, target.session.front.services.settings.max_upload)
    async with target.unless_gone(), aclosing(body):
        if kind.lower().startswith("multipart/"):
            paths = await _write_form(target, FormReader(body, parameter(kind, "boundary")), path, metadata)
        elif kind.partition(";")[0].strip().lower() == BYTES:
            paths = [await _absolute(target, path)]
            await _write(target, paths[0], body, metadata)
        else:
            raise Unsupported(f"an upload of the type {kind!r:.80}", f"send multipart/form-data or {BYTES}")
    more: dict[str, Any] = {"metadata": metadata} if metadata else {}
    written = [
        {"name": posixpath.basename(each), "path": each, "type": "file", **more}
        for each in map(readable, paths)
    ]
    return Response(json.dumps(written), headers=INERT, media_type="application/json")


def _metadata(request: Request) -> dict[str, str]:
    """Of two headers with one name, the first counts."""
    found: dict[str, str] = {}
    for header, value in request.headers.items():
        if header.startswith(_METADATA) and (name := header.removeprefix(_METADATA)):
            if not (value.isascii() and value.isprintable()):
                raise InvalidRequest(f"metadata: the value of {name!r:.80} is not printable ASCII")
            found.setdefault(name, value)
    return found


def _decoded(request: Request, limit: int) -> AsyncGenerator[bytes, None]:
    encoding = request.headers.get("content-encoding", "").strip().lower()
    if encoding not in ("", "identity", "gzip"):
        raise Unsupported(f"the Content-Encoding {encoding!r:.80}", "use gzip")
    return inflated(request.stream(), limit) if encoding == "gzip" else request.stream()


async def _absolute(target: Target, given: str | None) -> str:
    if not given:
        raise InvalidRequest("give the parameter `path`, or in a form a filename")
    path = posixpath.join((await target.account()).cwd, await target.path(given))
    return path if given.startswith("/") else posixpath.normpath(path)


async def _write_form(
    target: Target, form: FormReader, path: str | None, metadata: Mapping[str, str]
) -> list[str]:
    written, size = dict[str, None](), 0
    while part := await form.next_part():
        if part.name != "file":
            continue
        if (place := await _absolute(target, path or part.filename)) in written:
            raise InvalidRequest(f"the form has several files for {place!r:.200}; only the first was written")
        if (size := size + len(place)) > _ALL_PATHS:
            raise TooLarge(f"the form has too many files; its first {len(written):,} were written")
        await _write(target, place, form.content(), metadata)
        written[place] = None
    return list(written)


async def _write(
    target: Target, path: str, chunks: AsyncIterator[bytes], metadata: Mapping[str, str]
) -> None:
    """As on E2B, a file that it replaces keeps its mode, but not its owner or metadata."""
    account, start = await target.account(), bytearray()
    user, xattrs = f"{account.uid}:{account.gid}", xattrs_of(metadata)

    async def whole() -> AsyncGenerator[bytes, None]:
        yield bytes(start)
        async for chunk in chunks:
            yield chunk

    try:
        async for chunk in chunks:
            start += chunk
            if len(start) >= _SMALL_FILE:
                return await target.box.write_chunks(path, whole(), user=user, xattrs=xattrs)
        return await target.box.write(path, bytes(start), user=user, xattrs=xattrs)
    except InvalidRequest as error:
        if error.subcode == "disk_full":
            raise HostError(str(error)) from None
        raise

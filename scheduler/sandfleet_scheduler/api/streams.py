"""Responses that stream a guest's bytes."""

import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from fastapi.responses import StreamingResponse
from starlette.types import Send

from .middleware.calls import current

BYTES = "application/octet-stream"
NDJSON = "application/x-ndjson"
# A browser must never render what a guest wrote.
INERT = {
    "x-content-type-options": "nosniff",
    "content-security-policy": "sandbox",
    "cache-control": "no-store",
    "x-accel-buffering": "no",
}
_RANGE = re.compile(r"bytes=([0-9]{0,20})-([0-9]{0,20})")


def wanted_range(header: str, size: int) -> range | None:
    """Empty if it is outside the file. None asks for all: HTTP lets a server ignore a header of any form."""
    if not (match := _RANGE.fullmatch(header)) or not any(match.groups()):
        return None
    first, last = (int(number) if number else None for number in match.groups())
    if first is None:
        return range(max(size - (last or 0), 0), size)
    return range(first, size if last is None else min(last + 1, size))


def streaming(*media_types: str) -> dict[str, Any]:
    """The options of a route that answers with a stream."""
    content: dict[str, object] = {media_type: {} for media_type in media_types}
    return {"response_class": StreamingResponse, "responses": {200: {"content": content}}}


class _Measured(StreamingResponse):
    async def stream_response(self, send: Send) -> None:
        """Starlette runs this in a task of its own, whose time is the call's too."""
        sending = super().stream_response(send)
        await (call.turn.measure(sending) if (call := current.get(None)) else sending)


async def streamed(
    chunks: AsyncGenerator[bytes, None], media_type: str = BYTES, headers: Mapping[str, str] | None = None
) -> StreamingResponse:
    """Take the first chunk before answering, so that an early failure is still a problem document."""
    first = await anext(chunks, b"")

    async def body() -> AsyncGenerator[bytes, None]:
        async with aclosing(chunks):
            yield first
            async for chunk in chunks:
                yield chunk

    return _Measured(body(), media_type=media_type, headers={**INERT, **(headers or {})})

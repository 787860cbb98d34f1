"""Responses that stream a guest's bytes."""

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

"""The Connect protocol with JSON: calls with one answer, and calls with a stream of them."""

import json
import struct
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response

from sandfleet.errors import InvalidRequest, SandfleetError

from ..context import Current
from ..errors import Unsupported, rpc_error
from ..messages import Message
from ..streaming import Streamed
from .target import Target, find_target

M = TypeVar("M", bound=Message)
Reply = Mapping[str, Any]
Unary = Callable[[Target, M], Awaitable[Reply]]
Listing = Callable[[Target, M], AsyncGenerator[Reply, None]]
# The last argument is the seconds that the client gives the call, if it sets a limit.
Streaming = Callable[[Target, M, float | None], AsyncGenerator[Reply, None]]

_ENVELOPE = struct.Struct(">BI")  # flags, length
_END_OF_STREAM = 2
_PIECE = 32 * 1024
_STREAM_TYPE = "application/connect+json"


class RpcService:
    def __init__(self, name: str) -> None:
        self.router = APIRouter(prefix=f"/{name}")

    def unary(self, method: str, model: type[M]) -> Callable[[Unary[M]], Unary[M]]:
        def register(handler: Unary[M]) -> Unary[M]:
            @self.router.post(f"/{method}")
            async def call(request: Request, session: Current) -> Response:
                asked, target = model.parse(await _body(request)), await find_target(request, session)
                async with target.unless_gone():
                    return Response(json.dumps(await handler(target, asked)), media_type="application/json")

            return handler

        return register

    def listing(self, method: str, model: type[M], field: str) -> Callable[[Listing[M]], Listing[M]]:
        """A call whose one answer is a list, which is sent as it comes."""

        def register(handler: Listing[M]) -> Listing[M]:
            @self.router.post(f"/{method}")
            async def call(request: Request, session: Current) -> Response:
                asked, target = model.parse(await _body(request)), await find_target(request, session)

                async def pieces() -> AsyncGenerator[bytes, None]:
                    piece, comma = bytearray(f'{{"{field}": [', "ascii"), b""
                    async with target.unless_gone(), aclosing(handler(target, asked)) as items:
                        async for item in items:
                            piece += comma + json.dumps(item).encode()
                            comma = b","
                            if len(piece) >= _PIECE:
                                yield bytes(piece)
                                piece.clear()
                    yield bytes(piece) + b"]}"

                return Streamed(pieces(), "application/json")

            return handler

        return register

    def streaming(
        self, method: str, model: type[M], keep_alive: Reply
    ) -> Callable[[Streaming[M]], Streaming[M]]:
        def register(handler: Streaming[M]) -> Streaming[M]:
            @self.router.post(f"/{method}")
            async def call(request: Request, session: Current) -> Response:
                body, target = await _body(request), await find_target(request, session)

                async def frames() -> AsyncGenerator[bytes, None]:
                    try:
                        replies = handler(target, model.parse(_unframe(body)), _timeout(request))
                        async with target.unless_gone(), aclosing(replies):
                            async for reply in replies:
                                yield _frame(reply)
                    except SandfleetError as error:
                        yield _frame({"error": rpc_error(error)}, _END_OF_STREAM)
                    else:
                        yield _frame({}, _END_OF_STREAM)

                return Streamed(frames(), _STREAM_TYPE, keep_alive=_frame(keep_alive))

            return handler

        return register


async def _body(request: Request) -> bytes:
    if "json" not in request.headers.get("content-type", "json"):
        raise Unsupported("Connect's binary encoding", "send JSON, as E2B's SDKs do")
    for header in ("content-encoding", "connect-content-encoding"):
        if request.headers.get(header, "identity") != "identity":
            raise Unsupported("compressed calls")
    return await request.body()


def _timeout(request: Request) -> float | None:
    given = request.headers.get("connect-timeout-ms", "0")
    if not (given.isascii() and given.isdecimal() and len(given) <= 10):
        raise InvalidRequest("the header Connect-Timeout-Ms is not a number of at most 10 digits")
    return int(given) / 1000 or None


def _frame(message: Reply, flags: int = 0) -> bytes:
    data = json.dumps(message).encode()
    return _ENVELOPE.pack(flags, len(data)) + data


def _unframe(body: bytes) -> bytes:
    data = body[_ENVELOPE.size :]
    if body[: _ENVELOPE.size] != _ENVELOPE.pack(0, len(data)):
        raise InvalidRequest("the body is not one message in Connect's envelope")
    return data

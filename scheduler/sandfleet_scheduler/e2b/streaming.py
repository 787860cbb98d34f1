"""Responses that last as long as a guest likes, and end when their client hangs up."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing

from fastapi import Response
from starlette.types import Receive, Scope, Send

from sandfleet_store.runtime.aio import racing

from ..api.middleware.calls import current
from ..api.streams import INERT

_KEEP_ALIVE_EVERY = 20.0


class Streamed(Response):
    """Its head goes out with the first chunk, so an error before that is still an ordinary answer.

    `keep_alive` is sent now and then after that. The request's body must have been read.
    """

    def __init__(
        self,
        chunks: AsyncGenerator[bytes, None],
        media_type: str,
        headers: Mapping[str, str] = {},
        keep_alive: bytes = b"",
        status: int = 200,
    ) -> None:
        self.status_code, self.media_type, self.background = status, media_type, None
        self.init_headers({**INERT, **headers})
        self._chunks, self._keep_alive = chunks, keep_alive
        self._begun, self._sending = False, asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        pump = current.get().turn.measure(self._pump(send))
        async with racing(pump, _hang_up(receive), self._tick(send)) as (pumping, *_):
            if pumping.done():
                pumping.result()

    async def _pump(self, send: Send) -> None:
        async with aclosing(self._chunks):
            async for chunk in self._chunks:
                await self._write(send, chunk)
                current.get().turn.end()  # the guest may take long
        await self._write(send, b"", more=False)

    async def _tick(self, send: Send) -> None:
        while True:
            await asyncio.sleep(_KEEP_ALIVE_EVERY)
            if self._begun and self._keep_alive:
                await self._write(send, self._keep_alive)
                current.get().turn.end()

    async def _write(self, send: Send, chunk: bytes, *, more: bool = True) -> None:
        async with self._sending:
            if not self._begun:
                self._begun = True
                await send(
                    {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
                )
            await send({"type": "http.response.body", "body": chunk, "more_body": more})


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

"""Carry the SDK's requests straight to this server's own API, on behalf of a caller who is known."""

import asyncio
from collections.abc import AsyncIterator

import httpx
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Scope

from sandfleet import AsyncClient
from sandfleet_store.runtime.aio import stop

from ..api.auth import Caller
from ..api.middleware.calls import current

_PATIENCE = 20.0


def client_for(api: ASGIApp, caller: Caller) -> AsyncClient:
    """It has no connections, so it need not be closed."""
    return AsyncClient("http://api", token="-", patience=_PATIENCE, transport=_InProcess(api, caller))


class _InProcess(httpx.AsyncBaseTransport):
    """Unlike httpx's own transport for ASGI, it streams the response."""

    def __init__(self, api: ASGIApp, caller: Caller) -> None:
        self._api, self._caller = api, caller

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        path, _, query = request.url.raw_path.partition(b"?")
        scope = {
            "type": "http",
            "asgi": {"spec_version": "2.4"},  # so that no response listens for a disconnect
            "http_version": "1.1",
            "scheme": "http",
            "method": request.method,
            "path": request.url.path,
            "raw_path": path,
            "query_string": query,
            "headers": [(name.lower(), value) for name, value in request.headers.raw],
            "caller": self._caller,
            "from_front": True,
        }
        exchange = _Exchange(self._api, scope, request)
        try:
            head = await exchange.next_message()
            if head["status"] in (429, 503) and current.get().gone:  # or the SDK would try on for nobody
                raise ClientDisconnect
        except BaseException:
            await exchange.aclose()
            raise
        return httpx.Response(head["status"], headers=head["headers"], stream=exchange)


class _Exchange(httpx.AsyncByteStream):
    def __init__(self, api: ASGIApp, scope: Scope, request: httpx.Request) -> None:
        assert isinstance(request.stream, httpx.AsyncByteStream)
        self._body, self._call = aiter(request.stream), current.get()
        self._sent = asyncio.Queue[Message | None]()
        self._room = asyncio.Semaphore(2)  # a head and a body, so that a short answer never waits
        self._task = asyncio.create_task(self._serve(api, scope))
        self._task.add_done_callback(lambda _: self._sent.put_nowait(None))

    async def _serve(self, api: ASGIApp, scope: Scope) -> None:
        async def serve() -> None:
            await api(scope, self._receive, self._send)

        await self._call.turn.measure(serve())

    async def _receive(self) -> Message:
        chunk = await anext(self._body, None)
        return {"type": "http.request", "body": chunk or b"", "more_body": chunk is not None}

    async def _send(self, message: Message) -> None:
        await self._room.acquire()
        self._sent.put_nowait(message)

    async def next_message(self) -> Message:
        if (message := await self._sent.get()) is None:
            raise ClientDisconnect if self._call.gone else httpx.ReadError("the answer broke off")
        self._room.release()
        return message

    async def __aiter__(self) -> AsyncIterator[bytes]:
        more = True
        while more:
            message = await self.next_message()
            more = message.get("more_body", False)
            yield message.get("body", b"")

    async def aclose(self) -> None:
        await stop(self._task)

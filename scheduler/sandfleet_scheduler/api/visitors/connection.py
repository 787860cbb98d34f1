"""A client's connection that can stop speaking HTTP, as a WebSocket does after its handshake."""

import asyncio
from collections.abc import Iterable
from typing import Any

from ..middleware.client_connections import ClientConnection

_READ_AT_ONCE = 256 * 1024


class SwitchableConnection(ClientConnection):
    """Its bytes then pass unparsed, so no message has to fit in memory, and every extension works."""

    def __init__(self, *arguments: Any, **from_uvicorn: Any) -> None:
        super().__init__(*arguments, **from_uvicorn)
        self.closed, self.switched = asyncio.Event(), asyncio.Event()
        self._writable = asyncio.Event()
        self._reader: asyncio.StreamReader | None = None

    def switch(self, headers: Iterable[tuple[bytes, bytes]]) -> None:
        lines = [b"HTTP/1.1 101 Switching Protocols", *map(b": ".join, headers), b"", b""]
        self._reader = asyncio.StreamReader(_READ_AT_ONCE)
        self._reader.set_transport(self._client)
        self._client.write(b"\r\n".join(lines))
        self.switched.set()

    async def read(self) -> bytes:
        """What the client sends after the switch, and at its end nothing."""
        await self.switched.wait()
        assert self._reader
        return await self._reader.read(_READ_AT_ONCE)

    async def write(self, data: bytes, *, last: bool) -> None:
        if self.blocked:
            self._writable.clear()
            await self._writable.wait()
        if not self._client.is_closing():
            self._client.write(data)
            if last:
                self._client.close()

    def data_received(self, data: bytes) -> None:
        if self._reader:
            self._reader.feed_data(data)
        else:
            super().data_received(data)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.closed.set()
        self._writable.set()
        if self._reader:
            self._reader.feed_eof()

    def _unsupported_upgrade_warning(self) -> None:
        """uvicorn passes a handshake on as an ordinary request, and would log two lines for each."""

"""Byte streams on sockets. Nothing is read ahead, so a slow reader blocks its writer and costs no memory."""

import asyncio
import socket
import ssl
import struct
import time
from collections.abc import Awaitable
from contextlib import suppress

from sandfleet_store.runtime.aio import stop

CHUNK = 256 * 1024
_LATE_RESPONSE = 1.0
_BURST = 0.05  # seconds' worth of the rate


class RateMeter:
    """Counts one direction of all of a VM's connections, and holds it to a rate in bytes a second."""

    def __init__(self, rate: float | None = None) -> None:
        self.total = 0
        self.chunk = min(max(int(rate * _BURST), 1), CHUNK) if rate else CHUNK
        self._rate = rate
        self._paid_until = 0.0
        self._queue = asyncio.Lock()

    async def ready(self) -> None:
        if self._rate:
            async with self._queue:
                await asyncio.sleep(max(self._paid_until - time.monotonic(), 0))

    def count(self, size: int) -> None:
        self.total += size
        if self._rate:
            self._paid_until = max(self._paid_until, time.monotonic() - _BURST) + size / self._rate


async def readable(sock: socket.socket) -> None:
    loop, descriptor, ready = asyncio.get_running_loop(), sock.fileno(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


class SocketStream:
    def __init__(
        self, sock: socket.socket, incoming: RateMeter | None = None, outgoing: RateMeter | None = None
    ) -> None:
        sock.setblocking(False)
        self._socket = sock
        self._incoming, self._outgoing = incoming or RateMeter(), outgoing or RateMeter()
        self._loop = asyncio.get_running_loop()

    async def receive(self, most: int = CHUNK) -> bytes:
        """Empty at the end. Cancelling it loses nothing."""
        while True:
            await readable(self._socket)  # always by way of the loop, or a fast sender could monopolise it
            await self._incoming.ready()
            with suppress(BlockingIOError):
                data = self._socket.recv(min(most, self._incoming.chunk))
                self._incoming.count(len(data))
                return data

    async def peek(self) -> bytes:
        """The start of what has arrived, which stays to be received."""
        while True:
            await readable(self._socket)
            with suppress(BlockingIOError):
                return self._socket.recv(1024, socket.MSG_PEEK)

    async def send(self, data: bytes) -> None:
        for start in range(0, len(data), self._outgoing.chunk):
            part = memoryview(data)[start : start + self._outgoing.chunk]
            await self._outgoing.ready()
            self._outgoing.count(len(part))
            await self._loop.sock_sendall(self._socket, part)

    async def end(self) -> None:
        """Send no more, but go on receiving."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def abort(self) -> None:
        """Have the close reset the connection, so that the peer does not take a part for the whole."""
        with suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def close(self) -> None:
        self._socket.close()


class TlsStream:
    """Towards the server `name` or, without one, towards a client whose `hello` has been read."""

    def __init__(
        self, stream: SocketStream, context: ssl.SSLContext, *, name: str | None = None, hello: bytes = b""
    ) -> None:
        self._stream = stream
        self._in, self._out = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._in.write(hello)
        self._tls = context.wrap_bio(self._in, self._out, server_side=name is None, server_hostname=name)

    async def handshake(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
                return await self._flush()
            except ssl.SSLWantReadError:
                await self._flush()
            if not (data := await self._stream.receive()):
                raise ConnectionResetError("closed during the TLS handshake")
            self._in.write(data)

    async def receive(self) -> bytes:
        while True:
            parts = []
            try:
                while part := self._tls.read(16384):
                    parts.append(part)
            except ssl.SSLZeroReturnError:
                pass
            except ssl.SSLWantReadError:
                # Many peers close without notice. HTTP's own framing shows whether something is missing.
                if not parts and (data := await self._stream.receive()):
                    if self._out.pending > CHUNK:
                        raise ConnectionAbortedError("too many TLS messages that want an answer") from None
                    self._in.write(data)
                    continue
            return b"".join(parts)

    async def send(self, data: bytes) -> None:
        self._tls.write(data)
        await self._flush()

    async def end(self) -> None:
        unread = self._in.read()  # OpenSSL would take it for a breach of the shutdown
        if not self._tls.pending():
            with suppress(ssl.SSLError):
                self._tls.unwrap()
        self._in.write(unread)
        with suppress(OSError):
            await self._flush()
        await self._stream.end()

    async def _flush(self) -> None:
        await self._stream.send(self._out.read())


Stream = SocketStream | TlsStream


async def pump(source: Stream, target: Stream, first: bytes = b"") -> None:
    if first:
        await target.send(first)
    while data := await source.receive():
        await target.send(data)
    await target.end()


async def splice(guest: Stream, upstream: Stream, up: bytes = b"", down: bytes = b"") -> None:
    """`up` and `down` were read already."""
    await both_ways(pump(guest, upstream, up), pump(upstream, guest, down))


async def both_ways(up: Awaitable[None], down: Awaitable[None]) -> None:
    """Until both directions have ended, or one has failed."""
    upwards, downwards = asyncio.ensure_future(up), asyncio.ensure_future(down)
    try:
        await asyncio.wait([upwards, downwards], return_when=asyncio.FIRST_EXCEPTION)
        if not downwards.done():  # a server may answer and close without reading all
            await asyncio.wait([downwards], timeout=_LATE_RESPONSE)
        for direction in (upwards, downwards):
            if direction.done():
                direction.result()
    finally:
        upwards.cancel()
        await stop(downwards)
        await stop(upwards)

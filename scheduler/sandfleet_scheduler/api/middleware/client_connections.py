"""Clients' connections. uvicorn alone keeps one for ever that sends no request, or never ends its head."""

import asyncio
import socket
import struct
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MOST_IDLE = 8192
_LONGEST_HEAD = 128 * 1024
_HEAD_TOO_LONG = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\ncontent-length: 42\r\nconnection: close\r\n\r\n"
    b"The request's head is longer than 128 KiB."
)
_MOST_HEADERS = 100
_MOST_PIPELINED = 16
_STARTED_AT_ONCE = 4
_RESET = struct.pack("ii", 1, 0)


class IdleConnections:
    """Those that serve no tenant's call at present. They never take the descriptors that such calls need."""

    def __init__(self) -> None:
        import resource  # here, since `sandfleet dashboard` loads this module on Windows too

        self._most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, _MOST_IDLE)
        # Each has the oldest first.
        self._by_authenticated: dict[bool, dict[ClientConnection, None]] = {False: {}, True: {}}

    def add(self, connection: "ClientConnection") -> None:
        self._by_authenticated[bool(connection.tenant)][connection] = None
        if sum(map(len, self._by_authenticated.values())) > self._most:
            larger = max(self._by_authenticated.values(), key=len)
            next(iter(larger)).drop()

    def discard(self, connection: "ClientConnection") -> None:
        self._by_authenticated[bool(connection.tenant)].pop(connection, None)


class RequestPacer:
    """Starts only a few of each tenant's requests in one round of the loop, however many have come at once.

    A request is not parsed yet, so it counts as of the tenant that last used its connection, or of none.
    """

    def __init__(self) -> None:
        self._started = Counter[str | None]()
        self._queues: dict[str | None, deque[Callable[[], None]]] = {}

    def may_start(self, tenant: str | None) -> bool:
        if not self._started:
            asyncio.get_running_loop().call_soon(self._next_round)
        self._started[tenant] += 1
        return self._started[tenant] <= _STARTED_AT_ONCE

    def defer(self, tenant: str | None, start: Callable[[], None]) -> None:
        self._queues.setdefault(tenant, deque()).append(start)

    def _next_round(self) -> None:
        self._started.clear()
        for tenant, queue in list(self._queues.items()):
            while queue and self.may_start(tenant):
                queue.popleft()()
            if not queue:
                del self._queues[tenant]


class ClientConnection(HttpToolsProtocol):
    """A request finds it in its scope, as `state["connection"]`.

    It overrides only the callbacks that asyncio and httptools define, and reads none of uvicorn's attributes.
    """

    def __init__(
        self, idle: IdleConnections, pacer: RequestPacer, timeout: float, **from_uvicorn: Any
    ) -> None:
        self._scope_state = {"connection": self}
        from_uvicorn["app_state"] = self._scope_state
        super().__init__(**from_uvicorn)
        self.tenant: str | None = None  # whose call last came over it
        self.gone = False
        self.blocked = False  # the client is behind with reading
        self.on_hang_up: Callable[[], None] | None = None
        self._idle, self._pacer, self._timeout = idle, pacer, timeout
        self._deferred = b""
        self._calls = 0  # the next can begin before the last has tidied up
        self._unstarted = self._header_count = 0
        self._head: int | None = 0  # the bytes of one that has not ended; None during a body

    def begin_call(self) -> None:
        self._calls, self._unstarted = self._calls + 1, self._unstarted - 1
        self._timer.cancel()

    def assign(self, tenant: str) -> None:
        self._idle.discard(self)
        self.tenant = tenant

    def release(self) -> None:
        """Its call no longer counts against a tenant."""
        if not self.gone:
            self._idle.add(self)

    def end_call(self) -> None:
        self._calls -= 1
        if not (self._calls or self.gone):
            self._await_request()

    def drop(self) -> None:
        """Not `close`, which waits for a client that may never read."""
        self._idle.discard(self)
        if self.blocked:  # or the kernel would go on offering what it has not sent
            with suppress(OSError, AttributeError):  # it has just closed
                self._client.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
        self._client.abort()

    def _await_request(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._timeout, self.drop)
        self._idle.add(self)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._client = transport
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.gone, self.blocked = True, False
        self._scope_state.clear()  # without the reference cycle, it is freed at once
        self._timer.cancel()
        self._idle.discard(self)
        if self.on_hang_up:
            self.on_hang_up()

    def pause_writing(self) -> None:
        self.blocked = True
        super().pause_writing()

    def resume_writing(self) -> None:
        self.blocked = False
        super().resume_writing()

    def data_received(self, data: bytes) -> None:
        if self._head == 0 and not self._deferred and not self._pacer.may_start(self.tenant):
            self._deferred = data
            self._pacer.defer(self.tenant, self._parse)
        else:
            self._parse(data)

    def eof_received(self) -> None:
        self._parse()

    def _parse(self, data: bytes = b"") -> None:
        data, self._deferred = self._deferred + data, b""
        if not data or self._client.is_closing():
            return
        if self._head is not None:
            self._head += len(data)
        super().data_received(data)
        if self._head and self._head > _LONGEST_HEAD and not self._client.is_closing():
            self._client.write(_HEAD_TOO_LONG)
            self._client.close()

    # uvicorn answers 400 to what the parser's callbacks raise, and closes the connection.

    def on_header(self, name: bytes, value: bytes) -> None:
        self._header_count += 1
        if self._header_count > _MOST_HEADERS:
            raise ValueError("too many headers")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self._unstarted > _MOST_PIPELINED:
            raise ValueError("too many requests ahead of their answers")
        self._head, self._unstarted = None, self._unstarted + 1
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head = self._header_count = 0
        super().on_message_complete()

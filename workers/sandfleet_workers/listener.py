"""A worker's one address: sandbox traffic for its fleet's servers, and health probes for anybody.

uvicorn serves a socket either with TLS or without, so connections are accepted here and then handed to it.
"""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.server import ServerState

from sandfleet.errors import HostError
from sandfleet_store.runtime import peer_auth
from sandfleet_store.runtime.aio import background, wait_cancelled
from sandfleet_store.runtime.http_server import uvicorn_config
from sandfleet_store.runtime.retries import repeat_forever, retry_while_unavailable
from sandfleet_store.runtime.settings import Settings
from sandfleet_store.secrets.keys import KeyStore

from .network.gateway.streams import readable

_TLS_HANDSHAKE = b"\x16"  # the first byte of every TLS connection, and of no HTTP request
_HANDSHAKE_WITHIN = 30.0
_FINISH_WITHIN = 5.0


@asynccontextmanager
async def serving_worker(
    listener: socket.socket, name: str, keys: KeyStore, settings: Settings, probes: ASGIApp, traffic: ASGIApp
) -> AsyncIterator[None]:
    own = None if listener.family == socket.AF_UNIX else _operators_context(settings)
    server = _WorkerServer(listener, name, keys, own, probes, traffic)
    await retry_while_unavailable("reading the keys", server.refresh)

    async def follow_keys() -> None:
        await asyncio.sleep(peer_auth.REFRESH_EVERY)
        await server.refresh()

    try:
        async with background(
            repeat_forever("accepting connections", server.accept, longest_pause=1.0),
            repeat_forever("reading the keys", follow_keys, longest_pause=peer_auth.REFRESH_EVERY),
        ):
            yield
    finally:
        await server.close()


def _operators_context(settings: Settings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key)
    except OSError as error:
        raise HostError(f"cannot load {settings.tls_cert} and {settings.tls_key} for TLS: {error}") from None
    return context


class _DeferredProtocol(asyncio.Protocol):
    """Makes a connection's real protocol once the handshake has shown who is calling."""

    def __init__(self, make: Callable[[bool], asyncio.Protocol]) -> None:
        self._make = make

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        protocol = self._make(bool(transport.get_extra_info("peercert")))
        transport.set_protocol(protocol)
        protocol.connection_made(transport)


class _WorkerServer:
    _context: ssl.SSLContext

    def __init__(
        self,
        listener: socket.socket,
        name: str,
        keys: KeyStore,
        operators: ssl.SSLContext | None,
        probes: ASGIApp,
        traffic: ASGIApp,
    ) -> None:
        self._listener, self._name, self._keys, self._operators = listener, name, keys, operators
        self._probes, self._traffic = probes, traffic
        self._seed = b""
        self._state = ServerState()
        self._handshakes: set[asyncio.Task[None]] = set()
        self._config = uvicorn_config(self._route, interface="asgi3", log_config=None, timeout_keep_alive=75)
        self._config.load()
        listener.setblocking(False)

    async def refresh(self) -> None:
        if (seed := peer_auth.authority_seed(await self._keys.load())) != self._seed:
            self._seed, self._context = seed, peer_auth.worker_context(seed, self._name)
            self._context.sni_callback = self._choose_certificate

    def _choose_certificate(self, connection: Any, host: str | None, _: object) -> None:
        if self._operators and not (host or "").endswith(peer_auth.DOMAIN):
            connection.context = self._operators

    async def accept(self) -> None:
        connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
        task = asyncio.create_task(self._handshake(connection))
        self._handshakes.add(task)
        task.add_done_callback(self._handshakes.discard)

    async def _handshake(self, connection: socket.socket) -> None:
        # The transport gets a descriptor of its own, so that this one can be closed whatever happens.
        with connection, suppress(OSError):
            async with asyncio.timeout(_HANDSHAKE_WITHIN):
                await readable(connection)
                encrypted = connection.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE or self._operators
                context = self._context
                await asyncio.get_running_loop().connect_accepted_socket(
                    lambda: _DeferredProtocol(lambda trusted: self._protocol(context if trusted else None)),
                    connection.dup(),
                    ssl=context if encrypted else None,
                )

    def _protocol(self, verified_by: ssl.SSLContext | None) -> asyncio.Protocol:
        make: Callable[..., asyncio.Protocol] = self._config.http_protocol_class
        return make(config=self._config, server_state=self._state, app_state={"verified_by": verified_by})

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        verified_by, app = scope["state"]["verified_by"], self._probes
        if verified_by is self._context:
            app = self._traffic
        elif verified_by:
            problem = {"code": "not_here", "detail": "this connection is from before a key rotation"}
            app = JSONResponse(problem, 421, {"connection": "close"})
        await app(scope, receive, send)

    async def close(self) -> None:
        self._listener.close()
        for connection in list(self._state.connections):
            connection.shutdown()
        if self._state.tasks:
            await asyncio.wait(self._state.tasks, timeout=_FINISH_WITHIN)
        for task in (tasks := [*self._handshakes, *self._state.tasks]):
            task.cancel()
        await wait_cancelled(tasks)
        for connection in list(self._state.connections):
            connection.transport.abort()

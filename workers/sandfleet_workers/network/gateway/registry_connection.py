"""One connection of a guest to a package registry's host."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import h11

from sandfleet_store.runtime.aio import background

from ..packages import PackageAccess, PackageCache
from .access import EgressError, EgressFailed
from .connection import NOT_TRUSTED, ConnectionContext
from .http_relay import GuestPeer, HttpRelay
from .sniff import starts_tls
from .streams import SocketStream, Stream, TlsStream, splice


class RegistryConnection:
    """The cache answers every read of a package, whatever `allow` says.

    A job that could lose its rules and the operator's upstream to a wider `allow` would install a stranger's
    package in place of a private one. Other requests go to the host by `dial`, if `allow` grants it.
    """

    def __init__(
        self,
        vm: ConnectionContext,
        cache: PackageCache,
        packages: PackageAccess,
        dial: Callable[[], AbstractAsyncContextManager[SocketStream]] | None,
        guest: SocketStream,
        host: str,
        port: int,
    ) -> None:
        self._vm, self._cache, self._packages, self._dial = vm, cache, packages, dial
        self._socket, self._host, self._port = guest, host, port
        self._guest: Stream = guest
        self._http: GuestPeer | None = None

    async def run(self) -> None:
        if starts_tls(await self._socket.peek()):
            try:
                self._guest = await self._vm.as_server(self._socket, self._host)
            except ssl.SSLError:
                raise EgressFailed(NOT_TRUSTED) from None
        if not self._dial:
            async with self._to_cache() as cache:
                return await splice(self._guest, cache)
        self._http = guest = GuestPeer(self._guest, self._vm.turn)
        while isinstance(head := await guest.next(), h11.Request) and await self._relay(guest, head):
            pass
        return None

    async def explain(self, error: EgressError) -> bool:
        return self._http is not None and await self._http.explain(self._host, error)

    async def _relay(self, guest: GuestPeer, head: h11.Request) -> bool:
        """Each request gets a connection of its own, as a server may close one that is kept waiting."""
        vm, host, port = self._vm, self._host, self._port
        if await self._cache.answers(head, self._packages, named=vm.access.names(host, port)):
            async with self._to_cache() as cache:
                return await HttpRelay(guest, cache, host, lambda _: None).relay_one(head)
        assert self._dial
        async with self._dial() as plain:
            server = await vm.as_client(plain, host) if isinstance(self._guest, TlsStream) else plain
            return await vm.relay(guest, server, host, port).relay_one(head)

    @asynccontextmanager
    async def _to_cache(self) -> AsyncIterator[SocketStream]:
        """By way of a socket pair, so that packages count towards the rate like all else."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            reader, writer = await asyncio.open_unix_connection(sock=theirs)
            scheme = "https" if isinstance(self._guest, TlsStream) else "http"
            try:
                async with background(self._cache.serve(reader, writer, self._packages, scheme)):
                    yield SocketStream(ours)
            finally:
                writer.transport.abort()

"""Kept-alive connections to workers.

One httpx pool looks at each of its connections for every request, which is slow with the hundreds that
followed commands hold open. So each connection has a pool of its own, and the idle ones wait here.
"""

import math
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import anyio
import httpx

from sandfleet_store.ledger.jobs.record import SandboxLocation
from sandfleet_store.runtime import peer_auth
from sandfleet_store.runtime.http_server import UNIX
from sandfleet_store.secrets.keys import KeyStore

_MOST_IDLE = 64
_KEEP_ALIVE = 60.0  # less than a worker's


class _Peer(NamedTuple):
    """A connection serves only the worker whose certificate it checked, under the authority of that time."""

    worker: str
    address: str
    trust: ssl.SSLContext


class _Idle(NamedTuple):
    peer: _Peer
    transport: httpx.AsyncHTTPTransport
    since: float


class WorkerConnections:
    _context: ssl.SSLContext

    def __init__(self, keys: KeyStore) -> None:
        self._keys = keys
        self._seed, self._refreshed = b"", -math.inf
        self._idle: list[_Idle] = []

    async def _trust(self) -> ssl.SSLContext:
        if (now := time.monotonic()) - self._refreshed >= peer_auth.REFRESH_EVERY:
            if (seed := peer_auth.authority_seed(await self._keys.load())) != self._seed:
                self._seed, self._context = seed, peer_auth.server_context(seed)
            self._refreshed = now
        return self._context

    @asynccontextmanager
    async def send(self, location: SandboxLocation, request: httpx.Request) -> AsyncIterator[httpx.Response]:
        peer = _Peer(location.worker, location.address, await self._trust())
        transport, reusable = self._take(peer), False
        try:
            response = await transport.handle_async_request(request)
            yield response
            reusable = response.is_closed
        finally:
            with anyio.CancelScope(shield=True):  # Starlette cancels every step after a client has left
                await (self._keep(peer, transport) if reusable else transport.aclose())

    def _take(self, peer: _Peer) -> httpx.AsyncHTTPTransport:
        for index in reversed(range(len(self._idle))):
            if self._idle[index].peer == peer:
                return self._idle.pop(index).transport
        return httpx.AsyncHTTPTransport(
            uds=peer.address.removeprefix(UNIX) if peer.address.startswith(UNIX) else None,
            verify=peer.trust,
            limits=httpx.Limits(max_connections=1, keepalive_expiry=_KEEP_ALIVE),
        )

    async def _keep(self, peer: _Peer, transport: httpx.AsyncHTTPTransport) -> None:
        now = time.monotonic()
        self._idle.append(_Idle(peer, transport, now))
        while self._idle and (len(self._idle) > _MOST_IDLE or self._idle[0].since < now - _KEEP_ALIVE):
            await self._idle.pop(0).transport.aclose()

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().transport.aclose()

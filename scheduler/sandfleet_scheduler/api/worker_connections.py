"""Kept-alive connections to workers.

One httpx pool looks at each of its connections for every request, which is slow with the hundreds that
followed commands hold open. So each connection has a pool of its own, and the idle ones wait here.
"""

import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import anyio
import httpx

from sandfleet._errors import HostError
from sandfleet_store.endpoint import UNIX

_MOST_IDLE = 64
_KEEP_ALIVE = 60.0  # less than a worker's


class _Idle(NamedTuple):
    address: str
    transport: httpx.AsyncHTTPTransport
    since: float


class Connections:
    def __init__(self, ca_file: Path | None) -> None:
        self._ca_file = ca_file
        self._no_trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # spares plain HTTP loading certificates
        self._idle: list[_Idle] = []

    @cached_property
    def _trust(self) -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cafile=self._ca_file)
        except OSError as error:
            raise HostError(f"the server cannot load `worker_ca_file`, {self._ca_file}: {error}") from None

    @asynccontextmanager
    async def send(self, address: str, request: httpx.Request) -> AsyncIterator[httpx.Response]:
        transport, reusable = self._take(address), False
        try:
            response = await transport.handle_async_request(request)
            yield response
            reusable = response.is_closed
        finally:
            with anyio.CancelScope(shield=True):  # Starlette cancels every step after a client has left
                await (self._keep(address, transport) if reusable else transport.aclose())

    def _take(self, address: str) -> httpx.AsyncHTTPTransport:
        for index in reversed(range(len(self._idle))):
            if self._idle[index].address == address:
                return self._idle.pop(index).transport
        return httpx.AsyncHTTPTransport(
            uds=address.removeprefix(UNIX) if address.startswith(UNIX) else None,
            verify=self._trust if address.startswith("https:") else self._no_trust,
            limits=httpx.Limits(max_connections=1, keepalive_expiry=_KEEP_ALIVE),
        )

    async def _keep(self, address: str, transport: httpx.AsyncHTTPTransport) -> None:
        now = time.monotonic()
        self._idle.append(_Idle(address, transport, now))
        while self._idle and (len(self._idle) > _MOST_IDLE or self._idle[0].since < now - _KEEP_ALIVE):
            await self._idle.pop(0).transport.aclose()

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().transport.aclose()

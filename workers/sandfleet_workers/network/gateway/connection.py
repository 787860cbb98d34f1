"""One connection of a guest to an allowed host and port."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from sandfleet.models.network import WEB_PORTS
from sandfleet_store.runtime.aio import racing, stop

from .access import EgressDenied, EgressError, EgressFailed, NetworkAccess
from .authority import TenantAuthority
from .http_relay import HttpRelay
from .sniff import ClientHello, TrafficKind, classify, read_hello
from .streams import SocketStream, TlsStream, both_ways, pump

_HANDSHAKE = 30.0


@dataclass(frozen=True)
class ConnectionContext:
    """What the connections of one VM share."""

    access: NetworkAccess
    authority: Callable[[], TenantAuthority]
    trust: Callable[[], Awaitable[ssl.SSLContext]]
    turn: asyncio.Lock  # held for costly steps, so that the loop does one of them per VM at a time


class ProxiedConnection:
    def __init__(
        self, vm: ConnectionContext, guest: SocketStream, upstream: SocketStream, host: str, port: int
    ) -> None:
        self._vm, self._guest, self._upstream = vm, guest, upstream
        self._host, self._port = host, port
        self._relay: HttpRelay | None = None
        self._first = b""
        self._passed = 0  # how much of `_first` has gone upstream

    async def run(self) -> None:
        # The server may speak first, so its bytes are relayed while the guest's first bytes are awaited.
        async with racing(self._sniff(), pump(self._upstream, self._guest)) as (sniffing, down):
            if down.done():
                down.result()
            found = await sniffing
            if found is TrafficKind.HTTP:
                await stop(down)
                self._relay = HttpRelay(self._guest, self._upstream, self._vm.turn, self._host, self._check)
                await self._relay.run(self._first, self._passed)
            elif isinstance(found, ClientHello) and self._is_brokered(found):
                await stop(down)
                await self._broker()
            else:
                await both_ways(pump(self._guest, self._upstream, self._first[self._passed :]), down)

    async def explain(self, error: EgressError) -> bool:
        """Tell the guest the cause, if its protocol has a way to."""
        return self._relay is not None and await self._relay.explain(error)

    async def _sniff(self) -> TrafficKind | ClientHello:
        while data := await self._guest.receive():
            self._first += data
            kind = classify(self._first, web_port=self._port in WEB_PORTS)
            if kind is TrafficKind.MAYBE_HTTP:
                # Another protocol may wait for an answer by now. No web server acts on half a line.
                await self._upstream.send(self._first[self._passed :])
                self._passed = len(self._first)
            elif kind is TrafficKind.TLS:
                if hello := read_hello(self._first):
                    self._check(hello.server_name or self._host)
                    return hello
            elif kind is not TrafficKind.MAYBE_TLS:
                return kind
        return TrafficKind.OTHER

    def _check(self, host: str) -> None:
        if self._vm.access.refusal(host, self._port):
            raise EgressDenied(f"not in network.allow, but asked for on a connection to {self._host}", host)

    def _check_brokered(self, host: str) -> None:
        if host != self._host:  # a server that hosts both would hand the secret to the other
            raise EgressDenied(f"asked for on a connection to {self._host}, which carries a secret", host)

    def _is_brokered(self, hello: ClientHello) -> bool:
        return (
            bool(self._vm.access.secrets_for(self._host, self._port))
            and hello.server_name in (None, self._host)
            and (not hello.protocols or b"http/1.1" in hello.protocols)
        )

    async def _broker(self) -> None:
        vm, host = self._vm, self._host
        upstream = TlsStream(self._upstream, await vm.trust(), name=host)
        async with vm.turn:
            await asyncio.sleep(0)
            guest = TlsStream(self._guest, vm.authority().context(host), hello=self._first)
        try:
            await guest.handshake()
        except OSError:
            raise EgressFailed(
                "the program did not accept the gateway's certificate; see SSL_CERT_FILE"
            ) from None
        secrets = vm.access.secrets_for(host, self._port)
        self._relay = HttpRelay(guest, upstream, vm.turn, host, self._check_brokered, secrets)
        try:
            async with asyncio.timeout(_HANDSHAKE):
                await upstream.handshake()
        except ssl.SSLCertVerificationError as error:
            raise EgressFailed(f"the server's certificate is not trusted: {error.verify_message}") from None
        except OSError:
            raise EgressFailed("the TLS handshake with the server failed") from None
        await self._relay.run()

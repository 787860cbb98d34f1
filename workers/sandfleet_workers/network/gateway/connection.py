"""One connection of a guest to an allowed host and port."""

import asyncio
import ssl
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from sandfleet.models.spec.network import WEB_PORTS
from sandfleet_store.runtime.aio import racing, stop

from .access import EgressDenied, EgressError, EgressFailed, NetworkAccess
from .authority import TenantAuthority
from .http_relay import GuestPeer, HttpRelay
from .sniff import ClientHello, TrafficKind, classify, read_hello
from .streams import SocketStream, Stream, TlsStream, both_ways, pump

_HANDSHAKE = 30.0
NOT_TRUSTED = "the program did not accept the gateway's certificate; see SSL_CERT_FILE"


@dataclass
class ConnectionContext:
    """What one connection has of its VM's gateway."""

    access: NetworkAccess  # replaced when the VM's network changes
    authority: Callable[[], TenantAuthority]
    trust: Callable[[], Awaitable[ssl.SSLContext]]
    turn: asyncio.Lock  # held for costly steps, so that the loop does one of them per VM at a time
    # The hosts that its TLS hello or its latest request named. A request names at most two.
    asked: deque[str] = field(default_factory=partial(deque, maxlen=2))

    async def as_server(self, guest: SocketStream, host: str, hello: bytes = b"") -> TlsStream:
        """End the guest's TLS under the name `host`."""
        async with self.turn:
            await asyncio.sleep(0)
            secured = TlsStream(guest, self.authority().context(host), hello=hello)
        await secured.handshake()
        return secured

    async def as_client(self, server: SocketStream, host: str) -> TlsStream:
        secured = TlsStream(server, await self.trust(), name=host)
        try:
            async with asyncio.timeout(_HANDSHAKE):
                await secured.handshake()
        except ssl.SSLCertVerificationError as error:
            raise EgressFailed(f"the server's certificate is not trusted: {error.verify_message}") from None
        except OSError:
            raise EgressFailed("the TLS handshake with the server failed") from None
        return secured

    def check(self, host: str, port: int, asked: str) -> None:
        """Whether a guest may ask for another host on its connection to this one."""
        if self.access.refusal(asked, port):
            raise EgressDenied(f"not in network.allow, but asked for on a connection to {host}", asked)
        self.asked.append(asked)

    def relay(self, guest: GuestPeer, server: Stream, host: str, port: int) -> HttpRelay:
        """It carries the host's secrets if the server has proved its name."""
        secrets = self.access.secrets_for(host, port) if isinstance(server, TlsStream) else []

        def check_brokered(asked: str) -> None:
            if asked != host:  # a server that hosts both would hand the secret to the other
                raise EgressDenied(f"asked for on a connection to {host}, which carries a secret", asked)

        check = check_brokered if secrets else partial(self.check, host, port)
        return HttpRelay(guest, server, host, check, secrets)


class ProxiedConnection:
    def __init__(
        self, vm: ConnectionContext, guest: SocketStream, upstream: SocketStream, host: str, port: int
    ) -> None:
        self._vm, self._guest, self._upstream = vm, guest, upstream
        self._host, self._port = host, port
        self._http: GuestPeer | None = None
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
                self._http = GuestPeer(self._guest, self._vm.turn)
                relay = self._vm.relay(self._http, self._upstream, self._host, self._port)
                await relay.run(self._first, self._passed)
            elif isinstance(found, ClientHello) and self._is_brokered(found):
                await stop(down)
                await self._broker()
            else:
                await both_ways(pump(self._guest, self._upstream, self._first[self._passed :]), down)

    async def explain(self, error: EgressError) -> bool:
        """Tell the guest the cause, if its protocol has a way to."""
        return self._http is not None and await self._http.explain(self._host, error)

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
                    self._vm.check(self._host, self._port, hello.server_name or self._host)
                    return hello
            elif kind is not TrafficKind.MAYBE_TLS:
                return kind
        return TrafficKind.OTHER

    def _is_brokered(self, hello: ClientHello) -> bool:
        return (
            bool(self._vm.access.secrets_for(self._host, self._port))
            and hello.server_name in (None, self._host)
            and (not hello.protocols or b"http/1.1" in hello.protocols)
        )

    async def _broker(self) -> None:
        vm, host = self._vm, self._host
        try:
            self._http = GuestPeer(await vm.as_server(self._guest, host, self._first), vm.turn)
        except OSError:
            raise EgressFailed(NOT_TRUSTED) from None
        await vm.relay(self._http, await vm.as_client(self._upstream, host), host, self._port).run()

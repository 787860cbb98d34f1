"""Relay HTTP/1, checking every request.

Each message is parsed and written anew, so the server cannot find a request where the gateway saw a body.
"""

import asyncio
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from http import HTTPStatus

import h11

from sandfleet_store.runtime.aio import racing

from .access import BrokeredSecret, EgressDenied, EgressError, EgressFailed
from .broker import Headers, insert_secrets
from .request_limits import limited
from .sniff import LONGEST_HEAD
from .streams import Stream, splice

_AUTHORITY = re.compile(rb"([\w.-]{1,254})(?::[0-9]{0,5})?")
_ABSOLUTE = re.compile(rb"https?://([^/?]*)", re.IGNORECASE)
_MOST_HEADERS = 256
_MEASURED = 256 * 1024  # a body up to this size keeps a Content-Length when secrets are taken out of it
_LINGER = 2.0


def hosts_of(request: h11.Request) -> list[str]:
    """Every host that a server might take the request to be for."""
    fields = dict(request.headers)
    if request.method == b"CONNECT":
        raise EgressDenied("a CONNECT request; connect to the host itself")
    if not request.http_version.startswith(b"1."):
        raise EgressDenied("HTTP/2 without TLS, whose host cannot be checked")
    if {b"content-length", b"transfer-encoding"} <= fields.keys() or len(request.headers) > _MOST_HEADERS:
        raise _malformed()
    named = [fields[b"host"]] if b"host" in fields else []
    if absolute := _ABSOLUTE.match(request.target):
        named.append(absolute[1])
    elif request.target != b"*" and not request.target.startswith(b"/"):
        raise _malformed()
    matches = [_AUTHORITY.fullmatch(text) for text in named]
    if not all(matches):
        raise _malformed()
    return [match[1].decode().lower().removesuffix(".") for match in matches if match]


def _malformed() -> EgressDenied:
    return EgressDenied("a malformed or oversized HTTP request")


def _without(headers: Headers, name: bytes) -> Headers:
    return [header for header in headers if header[0].lower() != name]


class HttpPeer:
    """One end of a relay. A VM's peers take turns to parse."""

    def __init__(self, role: type[h11.CLIENT | h11.SERVER], stream: Stream, turn: asyncio.Lock) -> None:
        self.http = h11.Connection(role, LONGEST_HEAD)
        self.stream, self.turn = stream, turn
        self.unread = b""

    async def next(self) -> object:
        while True:
            async with self.turn:
                await asyncio.sleep(0)
                event = self.http.next_event()
            if event is not h11.NEED_DATA:
                return event
            data = self.unread or await self.stream.receive()
            # A head is parsed in one go, so h11 is never given much more than the longest.
            self.http.receive_data(data[:LONGEST_HEAD])
            self.unread = data[LONGEST_HEAD:]

    async def send(self, event: h11.Event) -> None:
        if data := self.http.send(event):
            await self.stream.send(data)

    def rest(self) -> bytes:
        return self.http.trailing_data[0] + self.unread


class GuestPeer(HttpPeer):
    def __init__(self, stream: Stream, turn: asyncio.Lock) -> None:
        super().__init__(h11.SERVER, stream, turn)

    async def next(self) -> object:
        try:
            return await super().next()
        except h11.ProtocolError:
            if self.http.trailing_data[1]:
                raise ConnectionResetError from None
            raise _malformed() from None

    async def explain(self, host: str, error: EgressError) -> bool:
        """Give the guest the cause as a response, unless another has begun."""
        if self.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return False
        status = HTTPStatus.FORBIDDEN if isinstance(error, EgressDenied) else HTTPStatus.BAD_GATEWAY
        body = f"Sandfleet's gateway: {error.host or host}: {error}\n".encode()
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: text/plain\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        await self.stream.send(head.encode() + body)
        await self.close()
        return True

    async def close(self) -> None:
        """Closing with data unread would reset the connection, and the guest could lose the response."""
        await self.stream.end()
        with suppress(OSError):
            async with asyncio.timeout(_LINGER):
                while await self.stream.receive():
                    pass


class HttpRelay:
    """`check` raises for a host that may not be asked for."""

    def __init__(
        self,
        guest: GuestPeer,
        upstream: Stream,
        host: str,
        check: Callable[[str], None],
        secrets: Sequence[BrokeredSecret] = (),
    ) -> None:
        self._guest, self._server = guest, HttpPeer(h11.CLIENT, upstream, guest.turn)
        self._host, self._check, self._secrets = host, check, secrets
        self._masker = insert_secrets([], secrets)[1]
        self._passed = b""
        self._bodiless = False
        self._server_reads = True

    async def run(self, first: bytes = b"", passed: int = 0) -> None:
        """`first` was read from the guest already, and `passed` bytes of that have gone upstream."""
        self._guest.unread, self._passed = first, first[:passed]
        while await self.relay_one():
            pass

    async def relay_one(self, head: h11.Request | None = None) -> bool:
        """A request, whose `head` may have been read, and its response. Return whether another may follow."""
        guest, server = self._guest, self._server
        await self._exchange(head)
        if guest.http.our_state is h11.SWITCHED_PROTOCOL:
            await splice(guest.stream, server.stream, guest.rest(), server.rest())
            return False
        if {*guest.http.states.values(), *server.http.states.values()} != {h11.DONE}:
            await guest.close()
            return False
        guest.http.start_next_cycle()
        server.http.start_next_cycle()
        return True

    async def _exchange(self, head: h11.Request | None) -> None:
        """Both directions run at once, as a server may answer before it has the whole request."""
        asked = asyncio.Event()

        async def answer() -> None:
            await self._relay_response()
            if self._guest.http.our_state in (h11.DONE, h11.SWITCHED_PROTOCOL):
                await asked.wait()

        async with racing(answer(), self._relay_request(head, asked)) as (answering, asking):
            if asking.done():
                asking.result()
            await answering

    async def _relay_request(self, head: h11.Request | None, asked: asyncio.Event) -> None:
        guest = self._guest
        event = head or await guest.next()
        try:
            while isinstance(event, h11.Request | h11.Data):
                await self._pass_on(self._checked(event) if isinstance(event, h11.Request) else event)
                event = await guest.next()
        except h11.ProtocolError:
            raise _malformed() from None
        if isinstance(event, h11.EndOfMessage):
            await self._pass_on(h11.EndOfMessage())  # without trailers, where a second Host could hide
            asked.set()
            if guest.rest():
                return
            guest.unread = await guest.stream.receive()  # to notice a guest that gives up waiting
            if guest.unread:
                return
        await self._server.stream.end()

    async def _pass_on(self, event: h11.Event) -> None:
        data = self._server.http.send(event) or b""
        if not data.startswith(self._passed):
            raise _malformed()
        data, self._passed = data[len(self._passed) :], b""
        try:
            if data and self._server_reads:
                await self._server.stream.send(data)
        except OSError:  # its response may say why
            self._server_reads = False

    def _checked(self, request: h11.Request) -> h11.Request:
        for host in hosts_of(request):
            self._check(host)
        headers, fields = request.headers.raw_items(), dict(request.headers)
        if b"host" not in fields:
            headers.append((b"Host", self._host.encode()))
        # In HTTP/2 the guest could ask for any host. A client that offers it does without.
        if any(name == b"upgrade" and b"h2" in value.lower() for name, value in request.headers):
            headers = _without(headers, b"upgrade")
        target, headers = limited(request.method, request.target, headers, self._secrets)
        if self._secrets:
            headers, self._masker = insert_secrets(headers, self._secrets)
        self._bodiless = request.method == b"HEAD"
        return h11.Request(method=request.method, target=target, headers=headers)

    async def _relay_response(self) -> None:
        guest, server = self._guest, self._server
        try:
            while isinstance(event := await server.next(), h11.InformationalResponse):
                if guest.http.their_http_version != b"1.0":
                    await guest.send(self._rewritten(event, event.headers.raw_items()))
                if event.status_code == HTTPStatus.SWITCHING_PROTOCOLS:
                    return
            if isinstance(event, h11.Response):
                await self._respond(event)
        except h11.ProtocolError:
            # The parser's message could quote a secret.
            if not server.http.trailing_data[1]:
                raise EgressFailed("the server's response is not valid HTTP") from None
            if guest.http.our_state is h11.SEND_BODY:
                raise EgressFailed("the server closed the connection in the middle of a response") from None
            # Otherwise the guest sees the close as it came, and knows best whether to ask again.

    async def _respond(self, response: h11.Response) -> None:
        guest, server, masker = self._guest, self._server, self._masker
        headers, fields = response.headers.raw_items(), dict(response.headers)
        bodiless = self._bodiless or response.status_code in (HTTPStatus.NO_CONTENT, HTTPStatus.NOT_MODIFIED)
        if self._secrets and b"content-length" in fields and not bodiless:
            headers = _without(headers, b"content-length")
            if int(fields[b"content-length"]) <= _MEASURED and b"transfer-encoding" not in fields:
                body = bytearray()
                while isinstance(event := await server.next(), h11.Data):
                    body += event.data
                data = masker.whole(bytes(body))
                await guest.send(
                    self._rewritten(response, [*headers, (b"Content-Length", b"%d" % len(data))])
                )
                await guest.send(h11.Data(data))
                return await guest.send(h11.EndOfMessage())
        await guest.send(self._rewritten(response, headers))
        while isinstance(event := await server.next(), h11.Data):
            if data := masker.feed(bytes(event.data)):
                await guest.send(h11.Data(data))
        if data := masker.finish():
            await guest.send(h11.Data(data))
        assert isinstance(event, h11.EndOfMessage)
        trailers = event.headers.raw_items() if guest.http.their_http_version == b"1.1" else []
        return await guest.send(h11.EndOfMessage(headers=self._masked(trailers)))

    def _rewritten(self, head: h11.Response | h11.InformationalResponse, headers: Headers) -> h11.Event:
        if isinstance(head, h11.Response) and head.http_version == b"1.0":
            headers = [*_without(headers, b"connection"), (b"Connection", b"close")]
        reason = self._masker.whole(head.reason)
        return type(head)(status_code=head.status_code, reason=reason, headers=self._masked(headers))

    def _masked(self, headers: Headers) -> Headers:
        return [(self._masker.whole(name), self._masker.whole(value)) for name, value in headers]

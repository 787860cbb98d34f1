"""Pass one request to a guest and its answer back, and after a WebSocket's handshake all that follows."""

import asyncio
from contextlib import suppress

import h11

from sandfleet.errors import Forbidden, InvalidRequest, TooLarge
from sandfleet.models.spec.units import MIB, format_size

from .guest_port import GuestPort
from .headers import Fields, HeaderRules
from .visit import BadGateway, Visit

_LONGEST_HEAD = 64 * 1024


class Exchange:
    """Both messages are parsed and written anew, so neither side can slip a second one past the rules."""

    def __init__(self, visit: Visit, guest: GuestPort, rules: HeaderRules, max_upload: int) -> None:
        self._visit, self._guest, self._rules, self._max_upload = visit, guest, rules, max_upload
        self._http = h11.Connection(h11.CLIENT, _LONGEST_HEAD)
        asks_to_switch = visit.headers.get("upgrade", "").lower() == "websocket"
        self._websocket = asks_to_switch and visit.scope["method"] == "GET" and not visit.has_body
        # Any page can hide its origin in a sandboxed frame, and browsers do not guard WebSockets.
        self._hidden_origin = visit.headers.get("origin") == "null"
        if self._websocket and self._hidden_origin:
            raise Forbidden("A page without an origin cannot open a WebSocket here.")
        self._head = self._request_head()

    def _request_head(self) -> bytes:
        scope, headers = self._visit.scope, self._visit.headers
        fields = self._rules.to_guest(scope["headers"])
        fields += _SWITCH if self._websocket else [(b"connection", b"close")]
        if "transfer-encoding" in headers:
            fields.append((b"transfer-encoding", b"chunked"))
        elif "content-length" in headers:
            self._check_size(size := int(headers["content-length"]))
            fields.append((b"content-length", b"%d" % size))
        target = b"?".join(filter(None, (scope["raw_path"], scope["query_string"])))
        try:
            head = self._http.send(h11.Request(method=scope["method"], target=target, headers=fields))
        except h11.LocalProtocolError:
            raise InvalidRequest("The request is not valid HTTP.") from None
        return head if self._visit.has_body else head + self._http.send(h11.EndOfMessage())

    def _check_size(self, size: int) -> None:
        if size > self._max_upload * MIB:
            raise TooLarge(f"A request may have at most {format_size(self._max_upload)}.")

    async def inwards(self) -> None:
        """Return only when the visitor has ended a WebSocket."""
        visit, guest = self._visit, self._guest
        is_open = await guest.write(self._head)
        if self._websocket:
            while is_open and (data := await visit.connection.read()):
                await visit.call.turn.take()
                await visit.pace(len(data))
                is_open = await guest.write(data)
            if is_open:
                return
        elif is_open and visit.has_body:
            await self._pass_request_body()
        visit.call.turn.end()
        await asyncio.Future()

    async def _pass_request_body(self) -> None:
        """A guest may answer without reading all of it."""
        size, more = 0, True
        while more and (message := await self._visit.call.receive())["type"] == "http.request":
            data, more = message["body"], message["more_body"]
            self._check_size(size := size + len(data))
            await self._visit.pace(len(data))
            framed = self._http.send(h11.Data(data)) if data else b""
            if not await self._guest.write(framed if more else framed + self._http.send(h11.EndOfMessage())):
                return

    async def outwards(self) -> None:
        head = await self._next_event()
        while isinstance(head, h11.InformationalResponse) and head.status_code != 101:
            await self._visit.call.turn.take()
            head = await self._next_event()
        if not isinstance(head, h11.Response | h11.InformationalResponse) or head.status_code > 599:
            raise _not_http()
        fields = self._rules.to_visitor(list(head.headers), cors=not self._hidden_origin) + _framing(head)
        await self._visit.send({"type": "http.response.start", "status": head.status_code, "headers": fields})
        if head.status_code == 101:
            await self._send_body(self._http.trailing_data[0])
            while data := await self._guest.read():
                await self._send_body(data)
        else:
            while isinstance(event := await self._next_event(), h11.Data):
                await self._send_body(bytes(event.data))
        await self._visit.send({"type": "http.response.body", "body": b""})

    async def _send_body(self, data: bytes) -> None:
        await self._visit.send({"type": "http.response.body", "body": data, "more_body": True})

    async def _next_event(self) -> object:
        with suppress(h11.RemoteProtocolError):
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(await self._guest.read())
            return event
        raise _not_http()


_SWITCH: Fields = [(b"connection", b"Upgrade"), (b"upgrade", b"websocket")]


def _framing(head: h11.Response | h11.InformationalResponse) -> Fields:
    if head.status_code == 101:
        return _SWITCH
    if head.status_code in (204, 304) or any(name == b"transfer-encoding" for name, _ in head.headers):
        return []
    return [(name, value) for name, value in head.headers if name == b"content-length"]


def _not_http() -> BadGateway:
    return BadGateway("The application's answer is not valid HTTP.")

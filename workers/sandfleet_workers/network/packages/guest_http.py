"""HTTP/1.1 with a guest."""

import asyncio
import json
import re
from dataclasses import dataclass
from urllib.parse import unquote

import h11

_LONGEST_HEAD = 16 * 1024
_LONGEST_PATH = 1024
_IDLE = 120.0
_STALLED = 600.0  # a slow or rate-limited guest is busy, not gone
_DISCARDED = 4 * 1024 * 1024
_REGISTRY_CODES = {403: "DENIED", 404: "MANIFEST_UNKNOWN", 405: "UNSUPPORTED"}


class GuestDisconnected(Exception):
    """The guest has closed the connection, or stopped reading."""


@dataclass(frozen=True)
class HttpRequest:
    method: str
    path: str
    authority: str  # as the guest calls the site; it only goes back to the guest
    proxied: bool  # only apt uses the cache as a proxy
    accept: str
    ranges: str
    from_pip: bool
    query: str
    has_login: bool

    @property
    def host(self) -> str:
        return self.authority.partition(":")[0].removesuffix(".")

    def part_of(self, size: int) -> range | None:
        """The one range that it asks for, which is empty if a file of that size has none of it."""
        match = re.fullmatch(r"bytes=([0-9]{0,18})-([0-9]{0,18})", self.ranges)
        if not match or not (match[1] or match[2]) or self.method != "GET":
            return None
        if not match[1]:
            return range(max(size - int(match[2]), 0), size)
        return range(int(match[1]), min(int(match[2] or size) + 1, size))


class GuestHttp:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=_LONGEST_HEAD)
        self._head_only = False

    @property
    def answering(self) -> bool:
        """Whether the status has been sent."""
        return self._http.our_state not in (h11.IDLE, h11.SEND_RESPONSE)

    async def next_request(self) -> HttpRequest | None:
        if self._http.our_state is h11.DONE and self._http.their_state is h11.DONE:
            self._http.start_next_cycle()
        if self._http.our_state is not h11.IDLE:
            return None
        self._head_only = False
        try:
            async with asyncio.timeout(_IDLE):
                if not isinstance(head := await self._event(), h11.Request):
                    return None
                self._head_only = head.method == b"HEAD"
                await self._discard_body()
        except h11.RemoteProtocolError as error:
            await self.refuse(error.error_status_hint, "this is not a well-formed HTTP request")
            return None
        except OSError:
            return None
        return read_request(head)

    async def start(self, status: int, headers: dict[str, str], reason: str = "OK") -> None:
        await self._send(h11.Response(status_code=status, headers=list(headers.items()), reason=reason))

    async def write(self, data: bytes) -> None:
        if not self._head_only:
            await self._send(h11.Data(data))

    async def end(self) -> None:
        await self._send(h11.EndOfMessage())

    async def refuse(self, status: int, reason: str, *, to_docker: bool = False) -> None:
        """pip and apt show the status line, npm the body's `error`, and uv its `detail`."""
        text = _one_line(reason)
        kind, document = "application/problem+json", {"status": status, "detail": text, "error": text}
        if to_docker:
            error = {"code": _REGISTRY_CODES.get(status, "UNKNOWN"), "message": text}
            kind, document = "application/json", {"errors": [error]}
        body = json.dumps(document).encode()
        headers = {"content-type": kind, "content-length": str(len(body))}
        await self.start(status, headers | ({"allow": "GET, HEAD"} if status == 405 else {}), text)
        await self.write(body)
        await self.end()

    async def refuse_index_to_pip(self, reason: str) -> None:
        """pip hides why it got no index, except that it quotes a content type that it does not know."""
        kind = f"text/plain ({_one_line(reason)})"
        await self.start(200, {"content-type": kind, "content-length": "0", "cache-control": "no-store"})
        await self.end()

    async def _event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await self._reader.read(_LONGEST_HEAD))
        return event

    async def _discard_body(self) -> None:
        """Closing on an unread body would reset the connection, and the client would retry."""
        left = 0 if self._http.they_are_waiting_for_100_continue else _DISCARDED
        while left > 0 and isinstance(event := await self._event(), h11.Data):
            left -= len(event.data)

    async def _send(self, event: h11.Event) -> None:
        data = self._http.send(event)
        try:
            self._writer.write(data or b"")
            async with asyncio.timeout(_STALLED):
                await self._writer.drain()
        except OSError:
            raise GuestDisconnected from None


def read_request(head: h11.Request) -> HttpRequest:
    headers = {name: value.decode("latin-1") for name, value in head.headers}
    target, _, query = head.target.decode("latin-1").partition("?")
    target, proxied = re.subn(r"\Ahttp://[^/]*/+", "/", target)
    authority = headers.get(b"host", "").lower()
    return HttpRequest(
        head.method.decode(),
        unquote(target) if len(target) <= _LONGEST_PATH else "",
        authority if re.fullmatch(r"[a-z0-9_.-]{1,254}(:[0-9]{1,5})?", authority) else "",
        bool(proxied),
        headers.get(b"accept", ""),
        "" if b"if-range" in headers else headers.get(b"range", ""),
        headers.get(b"user-agent", "").startswith("pip/"),
        query,
        b"authorization" in headers,
    )


def _one_line(reason: str) -> str:
    return "sandfleet: " + re.sub(r"[^ -~]", "?", reason)[:300].strip()

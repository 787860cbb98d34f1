"""Tell from a connection's first bytes whether it is web traffic, and read a TLS hello."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from .access import EgressDenied

LONGEST_HEAD = 64 * 1024
_MOST_RECORDS = 64
_HANDSHAKE, _CLIENT_HELLO = 22, 1
_SERVER_NAME, _ALPN = 0, 16
# Looser than the standard, as some servers are. What is taken for HTTP here is then parsed strictly.
_METHOD = re.compile(rb"[\w!#$%&'*+.^`|~-]{1,32}(?:\s|\Z)")
_REQUEST_LINE = re.compile(rb"\sHTTP/\d|\AGET\s+https?://", re.IGNORECASE)
_TARGET = re.compile(rb"\S+\s+(?:/|https?:)", re.IGNORECASE)


class TrafficKind(Enum):
    TLS = auto()
    HTTP = auto()
    OTHER = auto()
    MAYBE_TLS = auto()
    MAYBE_HTTP = auto()


def classify(data: bytes, *, web_port: bool) -> TrafficKind:
    """On a web port, what only resembles web traffic counts as such too, and so is refused later."""
    if data[0] == _HANDSHAKE or (web_port and 20 <= data[0] <= 24):
        if data[1:2] not in (b"", b"\x03"):
            return TrafficKind.OTHER
        if len(data) < 6:
            return TrafficKind.MAYBE_TLS
        return TrafficKind.TLS if web_port or data[5] == _CLIENT_HELLO else TrafficKind.OTHER
    text = data.lstrip()
    if text and not _METHOD.match(text):
        return TrafficKind.OTHER
    line, complete, _ = text.partition(b"\n")
    if not complete:
        if len(data) <= LONGEST_HEAD:
            return TrafficKind.MAYBE_HTTP
        return TrafficKind.HTTP if web_port or _TARGET.match(line) else TrafficKind.OTHER
    if line.startswith(b"PRI * HTTP/2.0") and not web_port:  # such as gRPC without TLS
        return TrafficKind.OTHER
    return TrafficKind.HTTP if _REQUEST_LINE.search(line) else TrafficKind.OTHER


def starts_tls(data: bytes) -> bool:
    return data[:1] == bytes([_HANDSHAKE])


def proxied_to(data: bytes) -> tuple[str, int] | None:
    """The host and port that a request to an HTTP proxy is for."""
    match = re.match(rb"[A-Z]+ http://([\w.-]{1,253})(?::([0-9]{1,5}))?/", data)
    return (match[1].decode().lower(), int(match[2] or 80)) if match else None


@dataclass(frozen=True)
class ClientHello:
    server_name: str | None
    protocols: tuple[bytes, ...]


class _Fields:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def __bool__(self) -> bool:
        return self._at < len(self._data)

    def take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > len(self._data):
            raise _malformed()
        return self._data[start : self._at]

    def sized(self, width: int) -> bytes:
        return self.take(int.from_bytes(self.take(width)))


def _malformed() -> EgressDenied:
    return EgressDenied("a malformed TLS hello")


def read_hello(data: bytes) -> ClientHello | None:
    """None until all of it is there. It may be split among records."""
    message, at = b"", 0
    for _ in range(_MOST_RECORDS):
        if len(data) < at + 5:
            return None
        end = at + 5 + int.from_bytes(data[at + 3 : at + 5])
        if data[at] != _HANDSHAKE or end > LONGEST_HEAD:
            break
        if len(data) < end:
            return None
        message, at = message + data[at + 5 : end], end
        if len(message) >= 4 + (size := int.from_bytes(message[1:4])):
            if message[0] != _CLIENT_HELLO:
                break
            return _parse(_Fields(message[4 : 4 + size]))
    raise _malformed()


def _parse(hello: _Fields) -> ClientHello:
    hello.take(34)  # version and random
    for width in (1, 2, 1):  # session, ciphers and compression
        hello.sized(width)
    listed = _Fields(hello.sized(2) if hello else b"")
    extensions: dict[int, bytes] = {}
    while listed:
        kind = int.from_bytes(listed.take(2))
        if kind in extensions or len(extensions) > 128:  # of two names, a server might heed the other
            raise _malformed()
        extensions[kind] = listed.sized(2)
    name = None
    if _SERVER_NAME in extensions:
        names = _Fields(_Fields(extensions[_SERVER_NAME]).sized(2))
        name_type, text = names.take(1), names.sized(2)
        if name_type != b"\0" or names or not re.fullmatch(rb"[\w.-]{1,254}", text):
            raise _malformed()
        name = text.decode().lower().removesuffix(".")
    offered = _Fields(_Fields(extensions.get(_ALPN, b"\0\0")).sized(2))
    protocols: list[bytes] = []
    while offered and len(protocols) < 32:
        protocols.append(offered.sized(1))
    return ClientHello(name, tuple(protocols))

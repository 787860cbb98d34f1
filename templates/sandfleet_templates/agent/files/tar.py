"""Reads a tar stream (ustar, GNU or pax) as it arrives.

`tarfile` pulls its input, so it would hold up the agent's only thread until the archive had ended.
"""

import os
from collections.abc import Generator
from typing import NamedTuple, TypeVar

from ..server import CallRefused

BLOCK = 512
FILES = (b"0", b"\0", b"7")
HARD_LINK, LINK, FOLDER = b"1", b"2", b"5"
_MAX_EXTENSION = 1 << 20

T = TypeVar("T")
Steps = Generator[None, None, T]  # yields whenever it needs more input


class Member(NamedTuple):
    kind: bytes
    name: str
    target: str
    mode: int
    size: int
    mtime: float


class TarReader:
    def __init__(self) -> None:
        self.buffer = bytearray()

    def next_member(self) -> Steps[Member | None]:
        extended: dict[bytes, bytes] = {}
        while any(header := (yield from self.take(BLOCK))):
            if _number(header[148:156]) != sum(header) - sum(header[148:156]) + 8 * ord(" "):
                raise CallRefused("it is not a plain tar archive")
            kind, size = header[156:157], _number(header[124:136])
            if kind not in (b"x", b"g", b"L", b"K"):
                return _member(header, extended)
            if not 0 <= size <= _MAX_EXTENSION:
                raise CallRefused("the archive has an oversized header")
            body = (yield from self.take(size + -size % BLOCK))[:size]
            if kind == b"x":
                extended.update(_records(body))
            elif kind != b"g":
                extended[b"path" if kind == b"L" else b"linkpath"] = _text(body)
        return None

    def take(self, size: int) -> Steps[bytes]:
        while len(self.buffer) < size:
            yield
        data = bytes(self.buffer[:size])
        del self.buffer[:size]
        return data


def _member(header: bytes, extended: dict[bytes, bytes]) -> Member:
    name = _text(header[:100])
    if header[257:263] == b"ustar\0" and header[345]:
        name = _text(header[345:500]) + b"/" + name
    size = int(extended.get(b"size", _number(header[124:136])))
    if size < 0 or any(key.startswith(b"GNU.sparse") for key in extended):
        raise CallRefused(f"the archive's {os.fsdecode(name)!r} is sparse or has no valid size")
    return Member(
        kind=header[156:157],
        name=os.fsdecode(extended.get(b"path", name)),
        target=os.fsdecode(extended.get(b"linkpath", _text(header[157:257]))),
        mode=_number(header[100:108]) & 0o7777,
        size=size,
        mtime=float(extended.get(b"mtime", _number(header[136:148]))),
    )


def _records(body: bytes) -> dict[bytes, bytes]:
    """Parse the `LENGTH KEY=VALUE` lines of a pax header."""
    records = {}
    while body:
        length = body.partition(b" ")[0]
        if not length.isdigit() or int(length) <= len(length):
            raise CallRefused("the archive has a damaged header")
        key, _, value = body[len(length) + 1 : int(length) - 1].partition(b"=")
        records[key] = value
        body = body[int(length) :]
    return records


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _number(field: bytes) -> int:
    if field[0] & 0x80:  # GNU's binary form, for what does not fit in octal
        return int.from_bytes(field[1:], "big", signed=field[0] == 0xFF)
    try:
        return int(_text(field).strip() or b"0", 8)
    except ValueError:
        raise CallRefused("it is not a plain tar archive") from None

"""The body of an upload as it arrives: inflated, and cut into the parts of a form."""

import zlib
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from email.message import Message as HeaderFields
from email.utils import collapse_rfc2231_value
from typing import NamedTuple

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser

from sandfleet.errors import InvalidRequest, TooLarge
from sandfleet.models.spec.units import MIB, format_size

from ...api.middleware.calls import take_turn

_PIECE = 64 * 1024
_LONGEST_HEAD = 16 * 1024  # of a part
_GZIP = zlib.MAX_WBITS | 16


async def inflated(chunks: AsyncIterator[bytes], limit: int) -> AsyncGenerator[bytes, None]:
    """`limit` is in MiB. A few bytes can hold any amount, so it is made in pieces."""
    inflater, size = zlib.decompressobj(_GZIP), 0
    async for data in chunks:
        is_full = False
        while data or is_full:
            if inflater.eof:  # a gzip stream may have several members
                inflater = zlib.decompressobj(_GZIP)
            try:
                piece = inflater.decompress(data, _PIECE)
            except zlib.error as error:
                raise InvalidRequest(f"the body is not valid gzip: {error}") from None
            if (size := size + len(piece)) > limit * MIB:
                raise TooLarge(f"the upload inflates to more than the server's limit of {format_size(limit)}")
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            is_full = len(piece) == _PIECE and not inflater.eof
            if piece:
                yield piece
            await take_turn()
    if not inflater.eof:
        raise InvalidRequest("the body is not valid gzip: it is cut short")


def parameter(header: str, name: str) -> str:
    """Of a header such as Content-Type. Empty if it has none."""
    fields = HeaderFields()
    fields["field"] = header
    try:
        header.encode()  # or other characters would silently stand in for bytes that are not UTF-8
        value = fields.get_param(name, "", "field")
        return value if isinstance(value, str) else collapse_rfc2231_value(value)
    except (TypeError, ValueError):  # from the numbered pieces and the character sets of RFC 2231
        raise InvalidRequest(f"the header {header!r:.200} is malformed, or is not UTF-8") from None


class FormPart(NamedTuple):
    name: str
    filename: str


class FormReader:
    """Read each part's `content` before the next part, or it is skipped."""

    def __init__(self, chunks: AsyncIterator[bytes], boundary: str) -> None:
        if not (0 < len(boundary) <= 200 and boundary.isascii()):
            raise InvalidRequest("the header Content-Type has no valid boundary")
        self._chunks, self._rest = chunks, memoryview(b"")
        self._parsed = deque[FormPart | bytes | None]()  # None ends a part
        self._head, self._has_ended = bytearray(), False
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._add_to_head,
                "on_header_value": self._add_to_head,
                "on_header_begin": lambda: self._add_to_head(b"\n", 0, 1),
                "on_headers_finished": self._end_head,
                "on_part_data": lambda data, start, end: self._parsed.append(bytes(data[start:end])),
                "on_part_end": lambda: self._parsed.append(None),
                "on_end": self._end,
            },
        )

    async def next_part(self) -> FormPart | None:
        while await self._fill():
            if isinstance(found := self._parsed.popleft(), FormPart):
                return found
        return None

    async def content(self) -> AsyncGenerator[bytes, None]:
        while await self._fill() and isinstance(data := self._parsed.popleft(), bytes):
            if data:
                yield data

    async def _fill(self) -> bool:
        """False after the form's end."""
        while not (self._parsed or self._has_ended):
            if not self._rest:
                if (chunk := await anext(self._chunks, None)) is None:
                    raise InvalidRequest("the form is cut short")
                self._rest = memoryview(chunk)
            piece, self._rest = bytes(self._rest[:_PIECE]), self._rest[_PIECE:]
            try:
                self._parser.write(piece)
            except FormParserError as error:
                raise InvalidRequest(f"the form is malformed: {error}") from None
            await take_turn()
        return bool(self._parsed)

    def _add_to_head(self, data: bytes, start: int, end: int) -> None:
        self._head += data[start:end]
        if len(self._head) > _LONGEST_HEAD:
            raise InvalidRequest("a part of the form has too long a head")

    def _end_head(self) -> None:
        """Each line of it has a header's name and value, with nothing between them."""
        name = "content-disposition"
        lines = self._head.decode(errors="surrogateescape").split("\n")
        header = next((line[len(name) :] for line in lines if line.lower().startswith(name)), "")
        self._parsed.append(FormPart(parameter(header, "name"), parameter(header, "filename")))
        self._head.clear()

    def _end(self) -> None:
        self._has_ended = True

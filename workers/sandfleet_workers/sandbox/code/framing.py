"""Separates a kernel's messages from the output among which it writes them. All of it is untrusted.

A message is JSON strings with tabs between them, from STX to ETX. It is cut into lines that each begin with
the kernel's mark, and that are short enough for a pipe to keep them whole.
"""

import json
import secrets
from typing import NamedTuple

from sandfleet.models.spec.units import MIB

LARGEST_MESSAGE = 16 * MIB
_LONGEST_LINE = 4096
_MOST_FIELDS = 65
_STX, _ETX = b"\x02", b"\x03"

Message = tuple[str, ...]
LOST: Message = ("lost",)
"""Stands for one that was too large, or damaged."""


def new_mark() -> str:
    return f"\x1e{secrets.token_hex(8)}"


class SplitterState(NamedTuple):
    held: bytes = b""  # the start of a line, or perhaps of a mark
    message: bytes | None = None  # its start, unless none is under way


class Splitter:
    """For one stream, however that is cut into chunks."""

    def __init__(self, mark: str, state: SplitterState | None = None) -> None:
        self._mark = mark.encode()
        self._held, message = state or SplitterState()
        self._message = None if message is None else bytearray(message)

    def save(self) -> SplitterState:
        return SplitterState(self._held, None if self._message is None else bytes(self._message))

    def feed(self, data: bytes) -> list[bytes | Message]:
        data, mark, at = self._held + data, self._mark, 0
        found: list[bytes | Message] = []
        while (start := data.find(mark, at)) >= 0:
            end = data.find(b"\n", start, start + _LONGEST_LINE)
            if end >= 0:
                found += [data[at:start], *self._take_line(data[start + len(mark) : end])]
                at = end + 1
            elif len(data) - start >= _LONGEST_LINE:  # no kernel wrote that
                found.append(data[at : start + _LONGEST_LINE])
                at = start + _LONGEST_LINE
            else:
                break
        else:
            start = data.rfind(mark[:1], max(at, len(data) - len(mark)))
            if start < 0 or not mark.startswith(data[start:]):
                start = len(data)
        self._held = data[start:]
        return [each for each in (*found, data[at:start]) if each]

    def _take_line(self, line: bytes) -> list[Message]:
        found = []
        if line.startswith(_STX):
            if self._message is not None:  # an interrupt cut it off
                found.append(LOST)
            self._message, line = bytearray(), line[1:]
        if self._message is None:
            return found
        self._message += line
        if len(self._message) > LARGEST_MESSAGE:
            found.append(LOST)
            self._message = None
        elif line.endswith(_ETX):
            found.append(_parse(self._message[:-1]))
            self._message = None
        return found


def _parse(message: bytearray) -> Message:
    """Only strings are parsed, so the work is in proportion to the size."""
    fields = message.split(b"\t", _MOST_FIELDS)
    if len(fields) > _MOST_FIELDS or not all(field.startswith(b'"') for field in fields):
        return LOST
    try:
        return tuple(json.loads(field.decode()).encode(errors="replace").decode() for field in fields)
    except ValueError:
        return LOST

"""One cell, and its masked output on the way to clients."""

import json
import time
from collections.abc import Sequence

from sandfleet.models.guest.code import CellError, CellStatus, is_binary
from sandfleet.models.spec.units import MIB
from sandfleet_store.log_format import STDERR

from ...guest.errors import printable
from ...masking import Maskers, Masks
from ..session.outbox import Outbox
from ..session.state import CellState

RESULTS = 3
"""The stream in its outbox that has a line of JSON for each result."""

_LONGEST_ERROR = 32 * 1024
_MOST_OVERFLOW = 4 * MIB
_PER_PIECE = 1024


class SessionCell:
    def __init__(self, state: CellState, masks: Masks) -> None:
        self.facts, self.outbox = state.facts, Outbox(state.outbox)
        self._masks, self._maskers = masks, Maskers(masks, state.maskers)
        self.began = time.monotonic()  # its turn, or its arrival on this worker

    @property
    def status(self) -> CellStatus:
        return CellStatus(**dict(self.facts), running=not self.outbox.over)

    @property
    def is_stopping(self) -> bool:
        """Then it waits for no reader, or one that has left would hold up the whole context."""
        return self.facts.stopping_for is not None

    @property
    def size(self) -> int:
        error = self.facts.error
        return self.outbox.size + (len(error.value) + len(error.traceback) if error else 0)

    def save(self) -> CellState:
        return CellState(facts=self.facts, outbox=self.outbox.save(), maskers=self._maskers.save())

    @property
    def last_stderr(self) -> str:
        said = b"".join(piece.data for piece in self.outbox.save().pieces if piece.stream == STDERR)
        return printable(said.decode(errors="replace").strip().rpartition("\n")[2], 300)

    def add_output(self, stream: int, data: bytes) -> None:
        self._append(stream, self._maskers.feed(stream, data))

    def add_result(self, fields: Sequence[str], *, is_value: bool) -> None:
        """`fields` are media types, each followed by its content."""
        data = {}
        for media_type, content in zip(fields[::2], fields[1::2], strict=False):
            masked = self._masks.text(content)
            if masked != content and is_binary(media_type):  # a mask would only damage it
                self.facts.truncated = True
            else:
                data[self._masks.text(media_type)] = masked
        if data:
            self._append(RESULTS, json.dumps({"is_value": is_value, "data": data}).encode() + b"\n")

    def _append(self, stream: int, data: bytes) -> None:
        if self.is_stopping:
            self.facts.overflow += len(data) + _PER_PIECE
            if self.facts.overflow > _MOST_OVERFLOW and self.outbox.is_full:
                self.facts.truncated = True
                return
        self.outbox.append(stream, data)

    def set_error(self, name: str, value: str, traceback: str | None = None) -> None:
        texts = (name, value, traceback or f"{name}: {value}\n")
        name, value, traceback = (_shortened(self._masks.text(text)) for text in texts)
        self.facts.error = CellError(name=name[:256], value=value, traceback=traceback)

    def finish(self) -> None:
        self.facts.spec = None
        for stream, data in self._maskers.flush():
            self.outbox.append(stream, data)
        self.outbox.finish()


def _shortened(text: str) -> str:
    half = _LONGEST_ERROR // 2
    return text if len(text) <= _LONGEST_ERROR else f"{text[:half]}\n[...]\n{text[-half:]}"

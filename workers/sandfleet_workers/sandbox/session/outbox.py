"""A guest's output on its way to clients, who read it from a cursor."""

import math
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sandfleet.errors import Conflict, QuotaExceeded
from sandfleet.models.guest.processes import OutputQuery
from sandfleet.models.spec.units import MIB

from .notifier import ChangeNotifier
from .state import OutboxState, OutputPiece

KEPT = MIB
_MOST_PIECES = 4096
_JOIN_BELOW = 4096
_MOST_READERS = 64
_USUAL_HOLD = 30.0
_ALIVE_EVERY = 3.0


@dataclass
class _Hold:
    cursor: int
    seconds: float
    until: float = math.inf  # while its response is open


class Outbox:
    """Keeps the latest output, and all that a reader holds. When that fills it, the writer has to wait.

    Bytes that were sent may yet be lost on the way, so only the cursor of a reader's next request frees them.
    """

    def __init__(self, state: OutboxState) -> None:
        self.end, self.over = state.end, state.over
        self._pieces = deque(state.pieces)
        self._holds: dict[str, _Hold] = {}
        self._change = ChangeNotifier()
        for reader, (cursor, seconds) in state.holds.items():
            self.hold(reader, cursor, seconds)

    @property
    def start(self) -> int:
        return self._pieces[0].start if self._pieces else self.end

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def is_full(self) -> bool:
        return self.size > KEPT or len(self._pieces) > _MOST_PIECES

    def save(self) -> OutboxState:
        now = time.monotonic()
        holds = {
            reader: (hold.cursor, hold.seconds) for reader, hold in self._holds.items() if hold.until > now
        }
        return OutboxState(pieces=list(self._pieces), end=self.end, over=self.over, holds=holds)

    def append(self, stream: int, data: bytes) -> None:
        last = self._pieces[-1] if self._pieces else None
        if last and last.stream == stream and len(last.data) < _JOIN_BELOW:
            self._pieces[-1] = last._replace(data=last.data + data)
        elif data:
            self._pieces.append(OutputPiece(self.end, stream, data))
        self.end += len(data)
        self._trim()

    def finish(self) -> None:
        self.over = True
        self._change.announce()

    async def room(self) -> None:
        while not await self._change.until(lambda: not self.is_full, 1.0):
            self._trim()  # a hold may have run out

    def hold(self, reader: str, cursor: int, seconds: float) -> None:
        """Keep what follows `cursor` for a reader that is yet to come."""
        self._holds.setdefault(reader, _Hold(cursor, seconds, time.monotonic() + seconds))

    def _trim(self) -> None:
        now = time.monotonic()
        self._holds = {reader: hold for reader, hold in self._holds.items() if hold.until > now}
        held = min((hold.cursor for hold in self._holds.values()), default=self.end)
        while self.is_full and self._pieces[0].end <= held:
            self._pieces.popleft()
        self._change.announce()

    @contextmanager
    def _holding(self, reading: OutputQuery) -> Iterator[None]:
        if reading.reader not in self._holds and len(self._holds) >= _MOST_READERS:
            away = [reader for reader, hold in self._holds.items() if hold.until < math.inf]
            if not away:
                raise QuotaExceeded(f"{_MOST_READERS} clients are reading this output already")
            del self._holds[min(away, key=lambda reader: self._holds[reader].until)]
        usual = _USUAL_HOLD if reading.follow else 0.0
        hold = _Hold(reading.cursor, usual if reading.hold is None else reading.hold)
        self._holds[reading.reader] = hold
        self._trim()
        try:
            yield
        finally:
            hold.until = time.monotonic() + hold.seconds

    def _after(self, cursor: int) -> list[OutputPiece]:
        found = []
        for piece in reversed(self._pieces):
            if piece.end <= cursor:
                break
            skip = max(cursor - piece.start, 0)
            found.append(OutputPiece(piece.start + skip, piece.stream, piece.data[skip:]))
        return found[::-1]

    async def read(self, reading: OutputQuery) -> AsyncGenerator[list[OutputPiece], None]:
        """Yield batches, the first at once. An empty one is a sign of life, and a gap is what was dropped.

        A follower's batches stop at the end, or where it has to come back with its cursor to make room.
        """
        cursor = reading.cursor
        if cursor > self.end:
            raise Conflict(f"the cursor {cursor} is past the output, which is {self.end} bytes so far")
        deadline = time.monotonic() + (math.inf if reading.wait is None else reading.wait)

        def must_return() -> bool:
            return self.is_full and cursor > reading.cursor

        with self._holding(reading):
            while True:
                batch, cursor = self._after(cursor), self.end
                yield batch
                left = deadline - time.monotonic()
                if not reading.follow or left <= 0:
                    return
                await self._change.until(
                    lambda: self.end > cursor or self.over or must_return(),  # noqa: B023
                    min(left, _ALIVE_EVERY),
                )
                if cursor == self.end and (self.over or must_return()):
                    return

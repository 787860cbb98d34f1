"""Input on its way to a guest. Each client writes at offsets of its own, so that a repeat adds nothing."""

from contextlib import suppress

from sandfleet.errors import Conflict
from sandfleet.models.guest.processes import InputQuery, InputStatus

from ...guest import GuestConnection, GuestError, GuestProcess
from .notifier import ChangeNotifier
from .state import InboxState

_MOST_WRITERS = 256


class Inbox:
    """Holds one body at a time, which is taken whole or not at all."""

    def __init__(self, state: InboxState) -> None:
        self._state = state
        self._change = ChangeNotifier()

    @property
    def is_open(self) -> bool:
        return not self._state.closing

    def save(self, sent: int) -> InboxState:
        """`sent` is how much of the whole input the guest's channel has taken."""
        state = self._state
        unsent = min(state.offset - sent, len(state.pending))
        return state.model_copy(update={"pending": state.pending[len(state.pending) - unsent :]})

    async def put(self, writing: InputQuery, data: bytes) -> InputStatus:
        state, end = self._state, writing.offset + len(data)

        def taken() -> int:
            return state.writers.get(writing.writer, 0)

        await self._change.until(lambda: state.closing or end <= taken() or not state.pending, writing.wait)
        if not state.closing:
            if writing.offset > taken():
                raise Conflict(f"the input is at offset {taken()}, so it cannot go on at {writing.offset}")
            if end > taken() and not state.pending:
                self._take(writing.writer, data[taken() - writing.offset :])
            state.closing = writing.close and end == taken()
            self._change.announce()
        return InputStatus(offset=taken(), open=self.is_open)

    def _take(self, writer: str, data: bytes) -> None:
        state = self._state
        state.pending, state.offset = data, state.offset + len(data)
        state.writers[writer] = state.writers.pop(writer, 0) + len(data)
        if len(state.writers) > _MOST_WRITERS:
            del state.writers[next(iter(state.writers))]

    async def feed(self, sink: GuestProcess | GuestConnection) -> None:
        """Pass the input on until it ends."""
        state = self._state
        with suppress(GuestError):  # whoever reads the output hears of it
            while not state.closed:
                await self._change.until(lambda: state.pending or state.closing)
                if state.pending:
                    await sink.write(state.pending)
                    state.pending = b""
                    self._change.announce()
                elif not state.closed:
                    sink.close_input()
                    state.closed = True
        self.abandon()

    async def flushed(self, seconds: float) -> None:
        await self._change.until(lambda: not self._state.pending, seconds)

    def abandon(self) -> None:
        """Nothing is left that could read it."""
        state = self._state
        state.pending, state.closing, state.closed = b"", True, True
        self._change.announce()

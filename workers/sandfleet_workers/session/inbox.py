"""Input on its way to a guest. Clients write it at offsets, so that a repeat adds nothing."""

from contextlib import suppress
from typing import Protocol

from sandfleet._errors import Conflict
from sandfleet._traffic_models import InputStatus, Writing

from ..guest import GuestError
from .change import Change
from .state import InboxState


class Sink(Protocol):
    async def write(self, data: bytes) -> None: ...
    def close_input(self) -> None: ...


class Inbox:
    """Holds one body at a time, which is taken whole or not at all."""

    def __init__(self, state: InboxState) -> None:
        self._state = state
        self._change = Change()

    @property
    def status(self) -> InputStatus:
        return InputStatus(offset=self._state.offset, open=not self._state.closing)

    def save(self, sent: int) -> InboxState:
        """`sent` is how much of the whole input the guest's channel has taken."""
        state = self._state
        unsent = min(state.offset - sent, len(state.pending))
        return state.model_copy(update={"pending": state.pending[len(state.pending) - unsent :]})

    async def put(self, writing: Writing, data: bytes) -> InputStatus:
        state, end = self._state, writing.offset + len(data)
        if writing.offset > state.offset and not state.closing:
            raise Conflict(f"the input is at offset {state.offset}, so it cannot go on at {writing.offset}")
        await self._change.until(
            lambda: state.closing or end <= state.offset or not state.pending, writing.wait
        )
        if not state.closing:
            if end > state.offset and not state.pending:
                state.pending, state.offset = data[state.offset - writing.offset :], end
            state.closing = writing.close and end == state.offset
            self._change.announce()
        return self.status

    async def feed(self, sink: Sink) -> None:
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

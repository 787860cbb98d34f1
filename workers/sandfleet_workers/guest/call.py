"""One request to the agent, with flow control for what it sends and receives."""

import asyncio
import copy
from collections.abc import AsyncIterable, Callable
from typing import TYPE_CHECKING

from sandfleet_templates.agent import messages
from sandfleet_templates.agent.link import ProtocolError
from sandfleet_workers.guest.errors import GuestError, printable, violation
from sandfleet_workers.guest.state import CallState

if TYPE_CHECKING:
    from sandfleet_workers.guest.channel import Channel


class GuestCall:
    def __init__(self, channel: "Channel", number: int, state: CallState) -> None:
        self.channel = channel
        self.number = number
        self.state = state
        self.is_quick = False  # then the guest may not stall it
        self.waiters = 0
        self.stalled = 0.0  # the seconds for which the guest has kept them waiting
        self._failure: Exception | None = None
        self._changed = asyncio.Event()

    def deliver(self, kind: int, body: bytes) -> None:
        """Take a message from the guest."""
        state = self.state
        if state.done:
            raise ProtocolError("it went on with a request that it had answered")
        if kind in messages.METERED:
            if state.allowance <= 0:
                raise ProtocolError("it sent more than it had credit for")
            state.allowance -= len(body) + messages.FEE
            state.inbox.append((kind, body))
        elif kind == messages.CREDIT and len(body) == 4:
            state.credit = min(state.credit + int.from_bytes(body, "little"), messages.WINDOW)
        elif kind == messages.STARTED and len(body) == 4 and state.pid is None:
            state.pid = int.from_bytes(body, "little")
        elif kind == messages.EXIT and state.exit is None:
            state.exit = body
        elif kind in (messages.DONE, messages.REFUSED):
            state.done = True
            state.refusal = printable(body.decode(errors="replace")) if kind == messages.REFUSED else None
        else:
            raise ProtocolError(f"it sent an unexpected message of kind {kind}")
        self.wake()

    def fail(self, error: Exception) -> None:
        """Let waiters raise `error`, unless the guest has already answered in full."""
        if not self.state.done:
            self._failure = self._failure or error
            self.wake()

    def violated(self, cause: object) -> Exception:
        """End the whole channel, since the guest broke the protocol, and return the error to raise."""
        return self.channel.abort(violation(cause))

    def wake(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def until(self, ready: Callable[[], object]) -> bool:
        """Wait for a condition. Return False if the call ended well without it."""
        while not ready():
            if self._failure:
                raise self._failure
            if self.state.refusal is not None:
                raise GuestError(self.state.refusal)
            if self.state.done:
                return False
            self.waiters += 1
            try:
                await self._changed.wait()
            finally:
                self.waiters -= 1
        self.stalled = 0.0
        return True

    async def receive(self) -> tuple[int, bytes] | None:
        """Return the kind and body of the next message, or None after the last."""
        state = self.state
        if not await self.until(lambda: state.inbox):
            return None
        kind, body = state.inbox.pop(0)
        state.consumed += len(body) + messages.FEE
        if state.consumed >= messages.CREDIT_AFTER and not state.done:
            self.channel.send(messages.CREDIT, self.number, state.consumed.to_bytes(4, "little"))
            state.allowance += state.consumed
            state.consumed = 0
        return kind, body

    async def feed(self, chunks: AsyncIterable[bytes]) -> None:
        """Send input and its end, or as much of it as the guest takes before it answers."""
        async for chunk in chunks:
            if await self.write(chunk) < len(chunk):
                return
        self.end_input()

    async def write(self, data: bytes) -> int:
        """Return how much was sent, which is everything unless the call or its process ends first."""
        state = self.state
        for start in range(0, len(data), messages.MAX_CHUNK):
            await self.until(lambda: state.exit is not None or state.input_ended or self._may_send())
            if state.input_ended:
                raise GuestError("the input has been closed, so no more can be written")
            if state.done or state.exit is not None:
                return start
            piece = data[start : start + messages.MAX_CHUNK]
            state.credit -= len(piece) + messages.FEE
            state.input_offset += len(piece)
            self.channel.send(messages.DATA, self.number, piece)
        return len(data)

    def end_input(self) -> None:
        if not self.state.input_ended:
            self.state.input_ended = True
            self.channel.send(messages.END, self.number)
            self.wake()

    def _may_send(self) -> bool:
        return self.state.credit > 0 and not (self.state.done or self._failure or self.channel.congested)

    async def answer(self) -> None:
        await self.until(lambda: False)

    def close(self) -> None:
        """Release the call, cancelling it in the guest if it is still open there."""
        if not self.state.done:
            self.channel.send(messages.CANCEL, self.number)
            self.fail(GuestError("the request was cancelled"))
        self.channel.forget(self.number)

    def save(self) -> CallState:
        return copy.deepcopy(self.state)

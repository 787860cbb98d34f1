"""Moves a call's bytes a little at a time, so that no call holds up another."""

import os
import select
from collections import deque
from collections.abc import Generator

from .loop import Callback
from .server import AgentCall

Steps = Generator[tuple[int, bytes] | None, None, None]  # a message, or None for a step without one

_STEPS_PER_TURN = 64


class InputForwarder:
    """Writes a call's input to a descriptor, which it owns. Input that has lost its reader is discarded."""

    def __init__(self, call: AgentCall, fd: int, on_close: Callback | None = None) -> None:
        self.closed = False
        self.ending = False
        self._call = call
        self._loop = call.server.loop
        self._fd = fd
        self._on_close = on_close
        self._queue: deque[bytes] = deque()
        self._written = 0  # of the first item

    def put(self, data: bytes) -> None:
        if self.closed:
            self._call.consumed(len(data))
        else:
            self._queue.append(data)
            self._feed()

    def end(self) -> None:
        """Close once everything has been written."""
        self.ending = True
        if not self._queue:
            self.close()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._loop.unwatch(self._fd)
        os.close(self._fd)
        while self._queue:
            self._call.consumed(len(self._queue.popleft()))
        if self._on_close:
            self._on_close()

    def discard(self) -> None:
        """Close without telling anyone."""
        self._on_close = None
        self.close()

    def _feed(self) -> None:
        while self._queue:
            data = self._queue[0]
            try:
                self._written += os.write(self._fd, data[self._written :])
            except BlockingIOError:
                self._loop.watch(self._fd, self._feed, select.POLLOUT)
                return
            except OSError:
                self.close()
                return
            if self._written == len(data):
                self._call.consumed(len(self._queue.popleft()))
                self._written = 0
        self._loop.unwatch(self._fd)
        if self.ending:
            self.close()


class Producer(AgentCall):
    """A call whose answer comes from a generator."""

    _steps: Steps | None = None

    def produce(self, steps: Steps) -> None:
        self._steps = steps
        self.on_credit()

    def on_credit(self) -> None:
        """Take a few steps at a time, so that a large tree does not block the agent's other calls."""
        for _ in range(_STEPS_PER_TURN):
            if self._steps is None or not self.may_send:
                return
            try:
                if message := next(self._steps):
                    self.send(*message)
            except StopIteration:
                self.finish()
                return
        self.server.loop.later(0, self._continue)

    def _continue(self) -> None:
        self.run_step(self.on_credit)

    def abandon(self) -> None:
        if self._steps:
            self._steps.close()
            self._steps = None

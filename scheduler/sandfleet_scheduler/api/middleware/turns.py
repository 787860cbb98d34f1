"""Tenants take turns at the server's one event loop, by the time for which their calls hold it.

A call waits for its turn only where it holds nothing that others need, such as a connection to Redis: at its
start, after a wait, and between the pieces of a body. Each step is timed by the clock, since on a host
that is short of CPUs it keeps others waiting for far longer than its CPU time.
"""

import asyncio
import math
import time
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

T = TypeVar("T")

# A tenant's calls that run at once. This keeps it from taking all connections to Redis and the object store.
_AT_ONCE_ALONE, _AT_ONCE_SHARING = 32, 4
_PRESENT_FOR = 30.0  # after a tenant's last turn, others still leave time for it
_BURST = 0.03  # seconds that a tenant can save up
_SLICE = 0.002  # seconds after which a call lets others go first
_LONGEST_TURN = 0.1  # a call that takes longer is waiting for something, so the next may start


class Turns:
    def __init__(self) -> None:
        self.backlogged: set[TimeAccount] = set()
        self._last: TimeAccount | None = None
        self._last_at = self._other_at = -math.inf

    def note(self, account: "TimeAccount", now: float) -> None:
        if account is not self._last:
            self._last, self._other_at = account, self._last_at
        self._last_at = now

    def has_rival(self, account: "TimeAccount", now: float) -> bool:
        return now - (self._other_at if account is self._last else self._last_at) < _PRESENT_FOR

    @property
    def share(self) -> float:
        """Of the loop's time, for each busy account. At least as much stays free for the others."""
        return 1 / (max(len(self.backlogged), 3) + 1)


class TimeAccount:
    """One tenant's time. `anonymous` callers never get the whole loop, and are no tenant's rival."""

    def __init__(self, turns: Turns, *, anonymous: bool = False) -> None:
        self._turns, self._anonymous = turns, anonymous
        self._credit, self._credited_at = _BURST, time.monotonic()
        self._spent = 0.0
        self._usual = 0.0  # what its recent turns have cost
        # Since when, oldest first. By a clock that stands still while its own calls keep the loop busy.
        self._running: dict[Turn, float] = {}
        self._queue: deque[tuple[Turn, asyncio.Future[None]]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    def charge(self, seconds: float) -> None:
        self._credit, self._spent = self._credit - seconds, self._spent + seconds

    async def acquire(self, turn: "Turn") -> None:
        now = time.monotonic()
        if not self._anonymous:
            self._turns.note(self, now)
        if not self._queue and not self._delay(now):
            self._running[turn] = now - self._spent
            return
        granted = asyncio.get_running_loop().create_future()
        (self._queue.appendleft if turn.urgent else self._queue.append)((turn, granted))
        if not self._timer:
            self._grant()
        await granted

    def release(self, turn: "Turn", cost: float) -> None:
        self._usual += (cost - self._usual) / 8
        self._running.pop(turn, None)
        if self._queue:
            self._grant()

    def _delay(self, now: float) -> float:
        """The seconds until another call may start, unless one ends sooner."""
        sharing, share = self._anonymous or self._turns.has_rival(self, now), self._turns.share
        earned = self._credit + (now - self._credited_at) * share
        self._credit, self._credited_at = min(earned, _BURST) if sharing else _BURST, now
        overdue = now - self._spent - _LONGEST_TURN
        while self._running and (oldest := next(iter(self._running.items())))[1] <= overdue:
            del self._running[oldest[0]]
        if len(self._running) >= (_AT_ONCE_SHARING if sharing else _AT_ONCE_ALONE):
            return oldest[1] - overdue
        # Those that have just started have not been charged yet.
        owed = len(self._running) * self._usual - self._credit
        return min(max(owed / share, 0.0), _LONGEST_TURN)

    def _grant(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        while self._queue:
            if delay := self._delay(now := time.monotonic()):
                self._turns.backlogged.add(self)
                self._timer = asyncio.get_running_loop().call_later(delay, self._grant)
                return
            turn, granted = self._queue.popleft()
            if not granted.cancelled():
                self._running[turn] = now - self._spent
                granted.set_result(None)
        self._turns.backlogged.discard(self)


class Turn:
    """One call's use of an account. An `urgent` one goes before the other calls of its tenant."""

    def __init__(self, account: TimeAccount, *, urgent: bool = False) -> None:
        self.account, self.urgent = account, urgent
        self._held = False
        self._cost = 0.0  # of this turn
        self._step_began: float | None = None
        self.in_threads: deque[float] = deque()  # seconds that are yet to be charged

    async def take(self) -> None:
        """Go on with the present turn if it has been short, or else wait for another."""
        if self._held:
            self._settle()
            if self._cost < _SLICE:
                return
            self.end()
            await asyncio.sleep(0)
        self._held = True
        await self.account.acquire(self)

    def end(self) -> None:
        if self._held:
            self._settle()
            cost, self._cost, self._held = self._cost, 0.0, False
            self.account.release(self, cost)

    @types.coroutine
    def measure(self, coroutine: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
        """Await `coroutine`, and charge the time of each of its steps."""
        resume: Callable[[Any], Any] = coroutine.send
        value: Any = None
        while True:
            self._step_began = time.monotonic()
            try:
                awaited = resume(value)
            except StopIteration as stop:
                result: T = stop.value
                return result
            finally:
                self._settle()
                self._step_began = None
            try:
                resume, value = coroutine.send, (yield awaited)
            except BaseException as error:
                resume, value = coroutine.throw, error

    def _settle(self) -> None:
        while self.in_threads:
            self._charge(self.in_threads.pop())
        if self._step_began is not None:
            began, self._step_began = self._step_began, time.monotonic()
            self._charge(self._step_began - began)

    def _charge(self, seconds: float) -> None:
        self._cost += seconds
        self.account.charge(seconds)

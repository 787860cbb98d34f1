"""The input and output of a process or a connection. Both go by offset, so every request can be repeated."""

import base64
import json
import math
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from ..errors import Pending, Unavailable
from ..models.guest.processes import InputStatus, new_id
from ..models.results import DROPPED_UNREAD, LogChunk
from .session import ApiSession, Retries

INPUT_CHUNK = 256 * 1024
_LONGEST_WAIT = 3600.0


def chunk_of(event: Mapping[str, Any]) -> LogChunk | None:
    if event["stream"] in ("stdout", "stderr"):
        return LogChunk(event["stream"], base64.b64decode(event["data"]), 1, event["cursor"])
    if event["stream"] == "dropped":
        text = f"{event['size']} {DROPPED_UNREAD}"
        return LogChunk("notice", text.encode(), 1, event["cursor"])
    return None


class OutputReader:
    """A cursor in the output at `route`. `end` is the last event, once that has come."""

    def __init__(self, session: ApiSession, route: str) -> None:
        self._session, self._route = session, route
        self._start: tuple[str, object] | None = None
        self.cursor = 0
        self.end: Mapping[str, Any] | None = None

    def begin_with(self, route: str, body: object) -> None:
        """Have the first request start the process too."""
        self._start = route, body

    async def read(
        self, *, follow: bool, deadline: float = math.inf, **options: object
    ) -> AsyncGenerator[LogChunk, None]:
        """A `notice` stands where output was dropped. Past `deadline` it stops, with `end` still None."""
        async with aclosing(self.events(follow=follow, deadline=deadline, **options)) as events:
            async for event in events:
                if chunk := chunk_of(event):
                    yield chunk

    async def events(
        self, *, follow: bool, deadline: float = math.inf, **options: object
    ) -> AsyncGenerator[Mapping[str, Any], None]:
        """All of them, as they were sent."""
        retries = Retries(self._session, deadline)
        while self.end is None:
            wait = min(max(deadline - time.monotonic(), 0), _LONGEST_WAIT) if follow else None
            last = None
            try:
                async with aclosing(self._lines({"follow": follow, "wait": wait}, options)) as lines:
                    async for line in lines:
                        event = json.loads(line)
                        retries.reset()
                        last, self._start, self.cursor = event["stream"], None, event["cursor"]
                        if last == "end":
                            self.end = event
                        yield event
                if last not in ("pause", "end"):
                    raise Unavailable("the sandbox's output broke off")
                if not follow or time.monotonic() >= deadline:
                    return
            except (Unavailable, Pending) as error:
                await retries.after(error)

    def _lines(self, how: Mapping[str, object], options: Mapping[str, object]) -> AsyncGenerator[bytes, None]:
        if self._start:
            return self._session.lines(self._start[0], options, method="POST", body=self._start[1])
        return self._session.lines(self._route, {**options, **how, "cursor": self.cursor})


class InputWriter:
    """One writer's place in the input at `route`."""

    def __init__(self, session: ApiSession, route: str) -> None:
        self._session, self._route = session, route
        self._writer, self._offset = new_id(), 0
        self.is_open = True

    async def offer(self, data: memoryview, *, close: bool, wait: float | None = None) -> int:
        """Send the start of `data`, and return how much of it was taken."""
        close = close and len(data) <= INPUT_CHUNK
        params = {"writer": self._writer, "offset": self._offset, "close": close, "wait": wait}
        answer = await self._session.call(
            "POST", self._route, params=params, content=bytes(data[:INPUT_CHUNK])
        )
        status, before = InputStatus.model_validate(answer), self._offset
        self._offset, self.is_open = status.offset, status.open
        return status.offset - before

    async def send(self, data: bytes, *, close: bool = False) -> bool:
        """Return when all of `data` has been taken, or False if the input closed first."""
        rest = memoryview(data)
        while True:
            rest = rest[await self.offer(rest, close=close) :]
            if not rest or not self.is_open:
                return not rest

"""Read a job's output, stored or live, as a stream of events."""

import base64
import json
import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import NamedTuple

from sandfleet_store.ledger.jobs.record import JobRecord
from sandfleet_store.log_format import NAMES, LogDecoder

from .auth import Caller
from .services import Services

_KEEP_ALIVE = 10.0
_EXPLAIN_AFTER = 1.5


class LogEvent(NamedTuple):
    stream: str  # or `alive`, which keeps a quiet stream open, or `end`
    data: bytes
    attempt: int
    offset: int  # in the attempt's framed log, after this event


@dataclass
class JobLogReader:
    """Reads from a cursor. With `one_attempt` it stops at that attempt's end, otherwise at the job's."""

    services: Services
    caller: Caller
    job_id: str
    attempt: int
    offset: int
    one_attempt: bool

    def __post_init__(self) -> None:
        self._opened = self._checked = time.monotonic()
        self._waiting: str | None = None

    def _event(self, stream: str, text: str = "") -> LogEvent:
        return LogEvent(stream, text.encode(), self.attempt, self.offset)

    async def events(self, follow: bool) -> AsyncGenerator[LogEvent, None]:
        if follow:
            yield self._event("alive")
        topics = f"log:{self.job_id}", f"end:{self.job_id}"
        async with aclosing(self.services.polls.poll(topics)) as changes:
            await anext(changes)
            while True:
                record = await self.services.records.get(self.caller.tenant, self.job_id)
                async for event in self._output(record):
                    yield event
                ended = record.ended(self.attempt)
                if ended and record.attempts > self.attempt and not self.one_attempt:
                    self.attempt, self.offset = self.attempt + 1, 0
                    why = ended.reason or f"exit code {ended.exit_code}"
                    yield self._event("notice", f"starting again as attempt {self.attempt}, after: {why}")
                elif record.done or not follow or (ended and self.one_attempt):
                    yield self._event("end")
                    return
                else:
                    async for event in self._while_quiet(record):
                        yield event
                    await anext(changes)

    async def _output(self, record: JobRecord) -> AsyncGenerator[LogEvent, None]:
        decoder = LogDecoder(self.offset)
        async with aclosing(self.services.records.log(record, self.attempt, self.offset)) as log:
            async for data in log:
                for stream, piece, self.offset in decoder.feed(data):
                    if stream in NAMES:
                        yield LogEvent(NAMES[stream], piece, self.attempt, self.offset)

    async def _while_quiet(self, record: JobRecord) -> AsyncGenerator[LogEvent, None]:
        now = time.monotonic()
        if now - self._checked >= _KEEP_ALIVE:
            self._checked = now
            await self.caller.recheck(self.services.ledger.tokens)
            yield self._event("alive")
        between_attempts = record.not_before and record.attempts
        if now - self._opened >= _EXPLAIN_AFTER and not (between_attempts or record.worker):
            why = await self.services.view.why_waiting(record, max_age=1.0)
            cause = why and re.split(", behind|, which ends in", why)[0]  # the rest changes too often
            if why and cause != self._waiting:
                self._waiting = cause
                yield self._event("notice", f"{'held' if record.state == 'held' else 'queued'}: {why}")


async def as_lines(events: AsyncGenerator[LogEvent, None]) -> AsyncGenerator[bytes, None]:
    async with aclosing(events):
        async for stream, data, attempt, offset in events:
            line = {"stream": stream, "attempt": attempt, "cursor": f"{attempt}:{offset}"}
            yield json.dumps({**line, "data": base64.b64encode(data).decode()}).encode() + b"\n"


async def as_bytes(
    events: AsyncGenerator[LogEvent, None], stream: str, skip: int
) -> AsyncGenerator[bytes, None]:
    async with aclosing(events):
        async for event in events:
            data = event.data if event.stream == stream else b""
            yield data[skip:]
            skip = max(skip - len(data), 0)

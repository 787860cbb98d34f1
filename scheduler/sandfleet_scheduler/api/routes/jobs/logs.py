"""A job's output, stored or live."""

import base64
import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Literal, NamedTuple

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from sandfleet.errors import NotFound
from sandfleet_store.ledger.jobs.record import JobRecord
from sandfleet_store.log_format import NAMES, LogDecoder

from ...auth import Caller, Member, identify
from ...middleware.calls import current
from ...services import Services, Shared
from ...streams import BYTES, NDJSON, streamed

router = APIRouter(tags=["jobs"])

_KEEP_ALIVE = 10.0
_EXPLAIN_AFTER = 1.5


class _LogEvent(NamedTuple):
    stream: str  # or `alive`, which keeps a quiet stream open, or `end`
    data: bytes
    attempt: int
    offset: int  # in the attempt's framed log, after this event


class _JobLogReader:
    """Reads from a cursor. With `one_attempt` it stops at that attempt's end, otherwise at the job's."""

    def __init__(
        self, context: Services, caller: Caller, job_id: str, attempt: int, offset: int, one_attempt: bool
    ) -> None:
        self._context, self._caller, self._job_id = context, caller, job_id
        self._attempt, self._offset, self._one_attempt = attempt, offset, one_attempt
        self._opened = self._checked = time.monotonic()
        self._waiting: str | None = None

    def _event(self, stream: str, text: str = "") -> _LogEvent:
        return _LogEvent(stream, text.encode(), self._attempt, self._offset)

    async def events(self, follow: bool) -> AsyncGenerator[_LogEvent, None]:
        topics = (f"log:{self._job_id}", f"end:{self._job_id}")
        with self._context.events.watch(topics) as watch:
            if follow:
                yield self._event("alive")
            while True:
                record = await self._context.records.get(self._caller.tenant, self._job_id)
                async for event in self._output(record):
                    yield event
                ended = record.ended(self._attempt)
                if ended and record.attempts > self._attempt and not self._one_attempt:
                    self._attempt, self._offset = self._attempt + 1, 0
                    why = ended.reason or f"exit code {ended.exit_code}"
                    yield self._event("notice", f"starting again as attempt {self._attempt}, after: {why}")
                elif record.done or not follow or (ended and self._one_attempt):
                    yield self._event("end")
                    return
                else:
                    async for event in self._meanwhile(record):
                        yield event
                    await current.get().wait(watch)

    async def _output(self, record: JobRecord) -> AsyncGenerator[_LogEvent, None]:
        decoder = LogDecoder(self._offset)
        async with aclosing(self._context.records.log(record, self._attempt, self._offset)) as log:
            async for data in log:
                for stream, piece, self._offset in decoder.feed(data):
                    if stream in NAMES:
                        yield _LogEvent(NAMES[stream], piece, self._attempt, self._offset)

    async def _meanwhile(self, record: JobRecord) -> AsyncGenerator[_LogEvent, None]:
        self._context.check_open()
        now = time.monotonic()
        if now - self._checked >= _KEEP_ALIVE:
            self._checked = now
            await identify(self._context, self._caller.token)  # a revoked token ends its streams too
            yield self._event("alive")
        if now - self._opened >= _EXPLAIN_AFTER and not (record.not_before or record.worker):
            why = await self._context.why_waiting(record, max_age=1.0)
            cause = why and why.partition(", behind")[0]  # the place in the queue changes too often
            if why and cause != self._waiting:
                self._waiting = cause
                yield self._event("notice", f"{'held' if record.state == 'held' else 'queued'}: {why}")


async def _as_lines(events: AsyncGenerator[_LogEvent, None]) -> AsyncGenerator[bytes, None]:
    async with aclosing(events):
        async for stream, data, attempt, offset in events:
            line = {"stream": stream, "attempt": attempt, "cursor": f"{attempt}:{offset}"}
            yield json.dumps({**line, "data": base64.b64encode(data).decode()}).encode() + b"\n"


async def _as_bytes(
    events: AsyncGenerator[_LogEvent, None], stream: str, skip: int
) -> AsyncGenerator[bytes, None]:
    async with aclosing(events):
        async for event in events:
            data = event.data if event.stream == stream else b""
            yield data[skip:]
            skip = max(skip - len(data), 0)


@router.get(
    "/jobs/{job_id}/logs",
    response_class=StreamingResponse,
    responses={200: {"content": {NDJSON: {}, BYTES: {}}}},
)
async def get_logs(
    job_id: str,
    caller: Member,
    context: Shared,
    stream: Annotated[
        Literal["stdout", "stderr"] | None, Query(description="The exact bytes of one stream of one attempt")
    ] = None,
    offset: Annotated[int, Query(ge=0, description="With `stream`: the bytes to skip")] = 0,
    cursor: Annotated[
        str | None, Query(pattern=r"^[1-9][0-9]{0,5}:[0-9]{1,15}$", description="Go on after this event")
    ] = None,
    attempt: Annotated[int | None, Query(ge=1, description="Only this attempt; default: the latest")] = None,
    follow: Annotated[bool, Query(description="Go on until the job ends")] = False,
) -> StreamingResponse:
    """Without `stream`: one JSON line for each event, with `stream`, `attempt`, `cursor` and base64 `data`.

    The last event's stream is `end`. A response without it was cut short: ask again with the last cursor.
    """
    record = await context.records.get(caller.tenant, job_id)
    latest = max(record.attempts, 1)
    start, position = map(int, cursor.split(":")) if cursor and not stream else (attempt or latest, 0)
    if start > latest:
        raise NotFound(f"job {job_id} has no attempt {start}; it has had {record.attempts}")
    if follow and not record.done:
        current.get().hold("wait")  # now, as it cannot be refused once its answer has begun
    events = _JobLogReader(context, caller, job_id, start, position, bool(stream or attempt)).events(follow)
    return await (
        streamed(_as_bytes(events, stream, offset)) if stream else streamed(_as_lines(events), NDJSON)
    )

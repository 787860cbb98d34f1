"""Run many jobs as one batch, keeping a bounded number submitted ahead of the caller."""

import time
from collections import Counter, deque
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import suppress
from typing import Any

from . import batches
from .batches import BatchEntry
from .errors import Conflict, Forbidden, InvalidRequest, NotFound, QuotaExceeded, SandfleetError, TooLarge
from .jobs import LONG_POLL, Core
from .models.batches import BatchSpec, Refusal
from .models.results import JobStatus, Result
from .transfer.shared_inputs import SharedInputs

MAX_WINDOW = 1000
# Jobs wait for each other to share a request only while their source and their uploads are this quick.
_GATHER_FOR = 0.05
_END: Any = object()


class _JobSource:
    """The caller's jobs, read and prepared only when they are asked for."""

    def __init__(self, core: Core, jobs: Iterable[Mapping[str, Any]], repeat: int, named: bool) -> None:
        self._core, self._jobs, self._repeat = core, iter(jobs), repeat
        self._shared = SharedInputs(watch=True)
        self._occurrences: Counter[str] | None = Counter() if named else None
        self._read, self._stride = 0, 1
        self.ready: deque[BatchEntry] = deque()  # kept over a refusal, as a stream can be read only once
        self.drained = False

    async def gather(self, room: int) -> None:
        """A source may take long over each job, so it is asked for more at once only after it was quick."""
        deadline = time.monotonic() + _GATHER_FOR
        while not self.drained and len(self.ready) < min(room, self._stride):
            if (fields := next(self._jobs, _END)) is _END:
                self.drained = True
            else:
                await self._prepare(fields)
            if time.monotonic() > deadline:
                self._stride = max(len(self.ready) // 2, 1)
                return
        self._stride = min(self._stride * 2, MAX_WINDOW)

    async def _prepare(self, fields: Mapping[str, Any]) -> None:
        try:
            spec = await self._core.prepare(fields, self._shared)
            batches.check_repeatable(spec, self._repeat)
        except (InvalidRequest, Forbidden, Conflict, TooLarge) as error:
            raise _at(self._read, error) from None
        first = occurrence = self._read * self._repeat
        if self._occurrences is not None:  # its place must not matter to a batch that can be continued
            occurrence = self._occurrences[content := spec.content]
            self._occurrences[content] += self._repeat
        job = batches.job_json(spec)
        self.ready.extend(BatchEntry(first + n, job, occurrence + n) for n in range(self._repeat))
        self._read += 1


def _at(index: int, error: SandfleetError) -> SandfleetError:
    return type(error)(f"job at index {index}: {error}")


class _MapWindow:
    def __init__(self, core: Core, source: _JobSource, spec: BatchSpec, size: int, repeat: int) -> None:
        self._session, self._source, self._spec = core.session, source, spec
        self._size, self._repeat = size, repeat
        self._batch: str | None = None
        self._over_quota = False
        self.stopped: SandfleetError | None = None  # raised once all that was submitted has been yielded
        self.running: dict[int, str] = {}  # by position; equal idempotency keys share an id
        self.ended: dict[int, JobStatus] = {}

    @property
    def _more(self) -> bool:
        return not self.stopped and bool(self._source.ready or not self._source.drained)

    @property
    def _room(self) -> int:
        return self._size - len(self.running) - len(self.ended) if self._more else 0

    @property
    def exhausted(self) -> bool:
        return not (self._more or self.running or self.ended)

    async def fill(self) -> None:
        self._over_quota = False
        if not (room := self._room):
            return
        try:
            await self._source.gather(room)
        except TooLarge as error:  # as of an upload past the quota, which is no reason to cancel the others
            self.stopped = error
            return
        ready = self._source.ready
        if not (entries := next(batches.in_requests(ready), [])[:room]):
            return
        self._batch = self._batch or (await batches.open_batch(self._session, self._spec)).id
        receipt = await batches.add(self._session, self._batch, entries)
        for job_id in receipt.ids:
            self.running[ready.popleft().position] = job_id
        if receipt.refusal:
            await self._meet(receipt.refusal, self._batch)

    async def _meet(self, refusal: Refusal, batch_id: str) -> None:
        error = batches.error_of(refusal)
        if isinstance(error, QuotaExceeded):
            self._over_quota = True
            if not self.running:
                await self._session.transport.sleep(error.retry_after or 1.0)
            return
        try:
            batch = await batches.status(self._session, batch_id)
        except NotFound:  # retention took it while the caller was busy
            self._batch = None
            return
        self.stopped = error if batch.reason else _at(self._source.ready[0].position // self._repeat, error)
        if not (batch.reason or isinstance(error, TooLarge)):
            raise self.stopped

    async def collect(self) -> None:
        if not self.running:
            return
        wait = 0 if self._room and not self._over_quota else LONG_POLL
        ended = await batches.ended(self._session, self.running.values(), wait)
        if wait and not ended and self._batch:
            await self._check_space(self._batch)
        for position, job_id in list(self.running.items()):
            if job_id in ended:
                self.ended[position] = ended[job_id]
                del self.running[position]

    async def _check_space(self, batch_id: str) -> None:
        with suppress(NotFound):
            if cause := (await batches.status(self._session, batch_id)).blocked:
                raise TooLarge(f"the remaining jobs cannot start: {cause}")

    async def abandon(self) -> None:
        """A request that was cut short may have queued jobs whose ids never arrived."""
        if self._batch and (self.running or self._source.ready):
            with suppress(SandfleetError):
                await batches.cancel(self._session, self._batch, deadline=0)


async def map_jobs(
    core: Core,
    jobs: Iterable[Mapping[str, Any]],
    batch: Mapping[str, Any],
    *,
    ordered: bool,
    window: int,
    repeat: int,
) -> AsyncGenerator[Result, None]:
    if not 1 <= window <= MAX_WINDOW:
        raise InvalidRequest(f"window: must be from 1 to {MAX_WINDOW}")
    if not 1 <= repeat <= batches.MAX_REPEAT:
        raise InvalidRequest(f"repeat: must be from 1 to {batches.MAX_REPEAT}")
    spec = BatchSpec.parse(batch)
    ahead, given = _MapWindow(core, _JobSource(core, jobs, repeat, bool(spec.name)), spec, window, repeat), 0
    try:
        while not ahead.exhausted:
            await ahead.fill()
            await ahead.collect()
            while (position := given if ordered else next(iter(ahead.ended), None)) in ahead.ended:
                yield await core.result(ahead.ended.pop(position))
                given += 1
        if ahead.stopped:
            raise ahead.stopped
    finally:
        await ahead.abandon()

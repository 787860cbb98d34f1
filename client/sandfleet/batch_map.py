"""Run many jobs as one batch, keeping a bounded number submitted ahead of the caller."""

import time
from collections import Counter, deque
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .errors import Conflict, Forbidden, InvalidRequest, NotFound, QuotaExceeded, SandfleetError, TooLarge
from .models.batches import (
    MAX_REPEAT,
    BatchEntry,
    BatchSpec,
    Refusal,
    check_repeatable,
    error_of,
    in_requests,
    job_json,
    unknown_name,
)
from .models.results import JobStatus, Result
from .models.spec.job import JobSpec
from .models.spec.references import is_id
from .transfer.shared_inputs import SharedInputs
from .transport.session import LONG_POLL

if TYPE_CHECKING:
    from .async_client import AsyncClient

MAX_WINDOW = 1000
# Jobs wait for each other to share a request only while their source and their uploads are this quick.
_GATHER_FOR = 0.05
_END: Any = object()


class _JobSource:
    """The caller's jobs, read and prepared only when they are asked for."""

    def __init__(
        self, client: "AsyncClient", jobs: Iterable[Mapping[str, Any]], repeat: int, named: bool
    ) -> None:
        self._client, self._jobs, self._repeat = client, iter(jobs), repeat
        self._shared = SharedInputs(watch=True)
        self._occurrences: Counter[str] | None = Counter() if named else None
        self._read, self._stride = 0, 1
        self._names: dict[str, int] = {}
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
            spec = await self._client.prepare(fields, shared=self._shared)
            check_repeatable(spec, self._repeat)
            self._check_names(spec)
        except (InvalidRequest, Forbidden, Conflict, TooLarge) as error:
            raise _with_index(self._read, error) from None
        first = occurrence = self._read * self._repeat
        if self._occurrences is not None:  # its place must not matter to a batch that can be continued
            occurrence = self._occurrences[content := spec.content]
            self._occurrences[content] += self._repeat
        job = job_json(spec)
        self.ready.extend(BatchEntry(first + n, job, occurrence + n) for n in range(self._repeat))
        self._read += 1

    def _check_names(self, spec: JobSpec) -> None:
        """In a continued batch, the server would take a name that comes later for a job of the last run."""
        for parent in spec.parents:
            if not is_id(parent) and parent not in self._names:
                raise InvalidRequest(
                    f"parents must come first, and so far {unknown_name(parent, self._names)}"
                )
        if spec.name and (first := self._names.setdefault(spec.name, self._read)) != self._read:
            raise InvalidRequest(f"the job at index {first} has the name {spec.name!r} too")


def _with_index(index: int, error: SandfleetError) -> SandfleetError:
    return type(error)(f"job at index {index}: {error}")


class _MapWindow:
    def __init__(
        self, client: "AsyncClient", source: _JobSource, spec: BatchSpec, size: int, repeat: int
    ) -> None:
        self._client, self._source, self._spec = client, source, spec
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
        if not (entries := next(in_requests(ready), [])[:room]):
            return
        self._batch = self._batch or (await self._client.open_batch(**dict(self._spec), recount=True)).id
        receipt = await self._client.add_to_batch(self._batch, entries)
        for job_id in receipt.ids:
            self.running[ready.popleft().position] = job_id
        if receipt.refusal:
            await self._handle_refusal(receipt.refusal, self._batch)

    async def _handle_refusal(self, refusal: Refusal, batch_id: str) -> None:
        error = error_of(refusal)
        if isinstance(error, QuotaExceeded):
            self._over_quota = True
            if not self.running:
                await self._client._session.transport.sleep(error.retry_after or 1.0)
            return
        try:
            batch = await self._client.batch(batch_id)
        except NotFound:  # retention took it while the caller was busy
            self._batch = None
            return
        self.stopped = (
            error if batch.reason else _with_index(self._source.ready[0].position // self._repeat, error)
        )
        if not (batch.reason or isinstance(error, TooLarge)):
            raise self.stopped

    async def collect(self) -> None:
        if not self.running:
            return
        wait = 0 if self._room and not self._over_quota else LONG_POLL
        ended = await self._client.wait_any(self.running.values(), wait)
        if wait and not ended and (cause := await self._blocked_by()):
            # The job that filled the quota may have ended since the wait did.
            ended = await self._client.wait_any(self.running.values(), 0)
            if not ended:
                raise TooLarge(f"the remaining jobs cannot start: {cause}")
        for position, job_id in list(self.running.items()):
            if job_id in ended:
                self.ended[position] = ended[job_id]
                del self.running[position]

    async def _blocked_by(self) -> str | None:
        with suppress(NotFound):
            return (await self._client.batch(self._batch)).blocked if self._batch else None
        return None

    async def abandon(self) -> None:
        """A request that was cut short may have queued jobs whose ids never arrived."""
        if self._batch and (self.running or self._source.ready):
            with suppress(SandfleetError):
                await self._client.cancel_batch(self._batch, patience=0)


async def map_jobs(
    client: "AsyncClient",
    jobs: Iterable[Mapping[str, Any]],
    batch: Mapping[str, Any],
    *,
    ordered: bool,
    window: int,
    repeat: int,
) -> AsyncGenerator[Result, None]:
    if not 1 <= window <= MAX_WINDOW:
        raise InvalidRequest(f"window: must be from 1 to {MAX_WINDOW}")
    if not 1 <= repeat <= MAX_REPEAT:
        raise InvalidRequest(f"repeat: must be from 1 to {MAX_REPEAT}")
    spec = BatchSpec.parse(batch)
    source = _JobSource(client, jobs, repeat, bool(spec.name))
    ahead, given = _MapWindow(client, source, spec, window, repeat), 0
    try:
        while not ahead.exhausted:
            await ahead.fill()
            await ahead.collect()
            while (position := given if ordered else next(iter(ahead.ended), None)) in ahead.ended:
                status = ahead.ended.pop(position)
                yield await client.job(status.id)._result(status)
                given += 1
        if ahead.stopped:
            raise ahead.stopped
    finally:
        await ahead.abandon()

"""Run many jobs, keeping a bounded number submitted ahead of the caller."""

from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import suppress
from typing import Any

from ._core import LONG_POLL, Core
from ._errors import Conflict, Forbidden, InvalidRequest, QuotaExceeded, SandfleetError, TooLarge
from ._results import JobStatus, Result
from ._spec import JobSpec

MAX_WINDOW = 1000
# Jobs submitted between two looks at the results, so that the first ones arrive while the window fills.
_BURST = 32


class _Window:
    def __init__(self, core: Core, jobs: Iterable[Mapping[str, Any]], size: int) -> None:
        self._core, self._size = core, size
        self._jobs = enumerate(jobs)
        self._next = next(self._jobs, None)
        self._prepared: JobSpec | None = None  # kept over a refusal, as a stream can be read only once
        self._over_quota = False
        self.running: dict[int, str] = {}  # by position; equal idempotency keys share an id
        self.ended: dict[int, JobStatus] = {}

    @property
    def exhausted(self) -> bool:
        return self._next is None and not self.running and not self.ended

    @property
    def _has_room(self) -> bool:
        return self._next is not None and len(self.running) + len(self.ended) < self._size

    async def fill(self) -> None:
        self._over_quota = False
        for _ in range(_BURST):
            if self._next is None or not self._has_room:
                return
            position, fields = self._next
            try:
                self._prepared = self._prepared or await self._core.prepare(fields)
                self.running[position] = await self._core.enqueue(self._prepared)
            except QuotaExceeded as error:
                self._over_quota = True
                if not self.running:
                    await self._core.session.transport.sleep(error.retry_after or 1.0)
                return
            except (InvalidRequest, Forbidden, Conflict, TooLarge) as error:
                raise type(error)(f"job at index {position}: {error}") from None
            self._prepared, self._next = None, next(self._jobs, None)

    async def collect(self) -> None:
        if not self.running:
            return
        wait = 0 if self._has_room and not self._over_quota else LONG_POLL
        body = {"ids": sorted(set(self.running.values())), "wait": wait}
        found = await self._core.session.call("POST", "/v1/jobs/wait", body=body)
        ended = {job["id"]: JobStatus.model_validate(job) for job in found["jobs"]}
        for position, job_id in list(self.running.items()):
            if job_id in ended:
                self.ended[position] = ended[job_id]
                del self.running[position]


async def map_jobs(
    core: Core, jobs: Iterable[Mapping[str, Any]], *, ordered: bool, window: int
) -> AsyncGenerator[Result, None]:
    if not 1 <= window <= MAX_WINDOW:
        raise InvalidRequest(f"window: must be from 1 to {MAX_WINDOW}")
    ahead, given = _Window(core, jobs, window), 0
    try:
        while not ahead.exhausted:
            await ahead.fill()
            await ahead.collect()
            while (position := given if ordered else next(iter(ahead.ended), None)) in ahead.ended:
                yield await core.result(ahead.ended.pop(position))
                given += 1
    finally:
        # The caller never learns these ids, so nobody else could stop them.
        with suppress(SandfleetError):
            for job_id in reversed(ahead.running.values()):
                await core.session.call("POST", f"/v1/jobs/{job_id}/cancel", deadline=0)

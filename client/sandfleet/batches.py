"""The requests about batches."""

from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .errors import BY_CODE, InvalidRequest, SandfleetError
from .models.batches import ITEMS_A_REQUEST, BatchSpec, BatchStatus, Receipt, Refusal, Verdict
from .models.results import JobStatus
from .models.spec import JobSpec
from .transport.session import ApiSession, route_of, tracing

MAX_REPEAT = 100_000
_REQUEST_BYTES = 512 * 1024  # half of the least that a server takes


class BatchEntry(NamedTuple):
    """A job of a batch, ready to send."""

    position: int
    job: str  # JSON
    occurrence: int


def job_json(spec: JobSpec) -> str:
    return spec.model_dump_json(exclude_unset=True)


def check_repeatable(spec: JobSpec, repeat: int) -> None:
    if spec.idempotency_key and repeat > 1:
        raise InvalidRequest("a job with an `idempotency_key` runs only once, so it cannot be repeated")


def in_requests(entries: Iterable[BatchEntry]) -> Iterator[list[BatchEntry]]:
    """Split into lists that each fit in one request."""
    some: list[BatchEntry] = []
    size = 0
    for entry in entries:
        length = len(entry.job.encode())
        if some and (len(some) == ITEMS_A_REQUEST or size + length > _REQUEST_BYTES):
            yield some
            some, size = [], 0
        some.append(entry)
        size += length
    if some:
        yield some


def error_of(refusal: Refusal) -> SandfleetError:
    return BY_CODE.get(refusal.code, SandfleetError)(refusal.detail, retry_after=refusal.retry_after)


def _route(batch_id: str, tail: str = "") -> str:
    return route_of("batch", "batches", batch_id) + tail


async def _send(session: ApiSession, route: str, entries: Sequence[BatchEntry]) -> Any:
    """A job too large for any request, or a batch that is gone, counts as a refusal of the first entry."""
    items = ",".join(f'{{"job":{entry.job},"occurrence":{entry.occurrence}}}' for entry in entries)
    headers = {"content-type": "application/json", **tracing()}
    try:
        return await session.call("POST", route, content=f'{{"items":[{items}]}}'.encode(), headers=headers)
    except SandfleetError as error:
        if error.code not in ("too_large", "not_found"):
            raise
        return {"ids": [], "refusal": {"index": 0, "code": error.code, "detail": str(error)}}


async def check(session: ApiSession, entries: Sequence[BatchEntry]) -> Refusal | None:
    return Verdict.model_validate(await _send(session, "/v1/jobs/check", entries)).refusal


async def add(session: ApiSession, batch_id: str, entries: Sequence[BatchEntry]) -> Receipt:
    return Receipt.model_validate(await _send(session, _route(batch_id, "/jobs"), entries))


async def open_batch(session: ApiSession, spec: BatchSpec) -> BatchStatus:
    return BatchStatus.model_validate(await session.call("POST", "/v1/batches", body=spec.model_dump()))


async def status(session: ApiSession, batch_id: str) -> BatchStatus:
    return BatchStatus.model_validate(await session.call("GET", _route(batch_id)))


async def cancel(session: ApiSession, batch_id: str, **request: Any) -> BatchStatus:
    return BatchStatus.model_validate(await session.call("POST", _route(batch_id, "/cancel"), **request))


async def listed(session: ApiSession, limit: int | None) -> AsyncGenerator[BatchStatus, None]:
    async for found in session.pages("batches", {}, limit):
        yield BatchStatus.model_validate(found)


async def ended(session: ApiSession, ids: Iterable[str], wait: float) -> Mapping[str, JobStatus]:
    """Those of the jobs that have ended, as soon as there is one."""
    found: dict[str, JobStatus] = {}
    left, more = set(ids), True
    while left and more:
        page = await session.call(
            "POST", "/v1/jobs/wait", body={"ids": sorted(left), "wait": 0 if found else wait}
        )
        found |= {job["id"]: JobStatus.model_validate(job) for job in page["jobs"]}
        left, more = left - found.keys(), page.get("more", False)
    return found

"""Read, wait for, list and cancel jobs."""

import time
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field
from starlette.convertors import StringConvertor, register_url_convertor

from sandfleet.models.results import JobPage, JobStatus, ResponseModel, State
from sandfleet.models.validation import RequestModel
from sandfleet_store.ledger.jobs.record import JobRecord
from sandfleet_store.runtime.aio import for_each_concurrently

from ...auth import Member, Submitter
from ...middleware.calls import current, take_turn
from ...paging import PAGE_BYTES, Cursor, Labels, Limit, labelled, page
from ...services import Services, Shared


class _JobId(StringConvertor):
    regex = "(?!(?:wait|check)$)[^/]+"  # those paths are other routes'


register_url_convertor("job_id", _JobId())
router = APIRouter(tags=["jobs"])

_LONGEST_WAIT = 300
_ARCHIVED_AT_ONCE = 8
_IDS_TO_A_PLACE = 100  # of the tenant's `max_waiting`


class WaitFor(RequestModel):
    ids: list[Annotated[str, Field(pattern=r"^job_[a-z0-9_]{1,60}$")]] = Field(min_length=1, max_length=1000)
    wait: float = Field(0, ge=0, le=_LONGEST_WAIT, description="Seconds to wait for the first to end")


class Ended(ResponseModel):
    jobs: list[JobStatus]
    more: bool = Field(False, description="The page is full, so others of the jobs may have ended too")


async def _archived(context: Services, tenant: str, ids: list[str]) -> list[JobRecord]:
    """As many as make a page."""
    records: list[JobRecord] = []
    size, turn = 0, current.get().turn

    async def read(job_id: str) -> None:
        nonlocal size
        if size < PAGE_BYTES:
            records.append(record := await context.records.archived(tenant, job_id))
            size += record.size

    for start in range(0, len(ids), _ARCHIVED_AT_ONCE):
        if size >= PAGE_BYTES:
            break
        await turn.take()
        await for_each_concurrently(
            _ARCHIVED_AT_ONCE, lambda id: turn.measure(read(id)), ids[start : start + _ARCHIVED_AT_ONCE]
        )
    return records


async def _ended(context: Services, tenant: str, ids: list[str], wait: float) -> list[JobRecord]:
    deadline = time.monotonic() + wait
    with context.events.watch(f"end:{job_id}" for job_id in ids) as watch:
        while True:
            found = await context.ledger.jobs.read(tenant, ids, ended=True)
            archived = await _archived(context, tenant, [job_id for job_id in ids if job_id not in found])
            ended = [record for record in found.values() if record] + archived
            if ended or (left := deadline - time.monotonic()) <= 0:
                return ended
            context.check_open()
            await current.get().wait(watch, left, places=1 + len(ids) // _IDS_TO_A_PLACE)


@router.post("/jobs/wait")
async def wait_for_jobs(request: WaitFor, caller: Member, context: Shared) -> Ended:
    """Those of the given jobs that have ended, as soon as there is one.

    An answer ends once it has 2 MiB. While `more` is true, ask again for the jobs that it lacks.
    """
    jobs, size = [], 0
    records = await _ended(context, caller.tenant, list(dict.fromkeys(request.ids)), request.wait)
    for record in records:
        await take_turn()
        jobs.append(status := await context.records.status(record))
        if (size := size + len(status.model_dump_json())) >= PAGE_BYTES:
            break
    return Ended(jobs=jobs, more=max(size, sum(record.size for record in records)) >= PAGE_BYTES)


@router.get("/jobs/{job_id:job_id}")
async def get_job(
    job_id: str,
    caller: Member,
    context: Shared,
    wait: Annotated[float, Query(ge=0, le=_LONGEST_WAIT, description="Seconds to wait for its end")] = 0,
) -> JobStatus:
    """One job, also after it has left the ledger for the archive."""
    ended = await _ended(context, caller.tenant, [job_id], wait) if wait and job_id.startswith("job_") else []
    record = ended[0] if ended else await context.records.get(caller.tenant, job_id)
    return await context.records.status(record, waiting=await context.why_waiting(record))


@router.post("/jobs/{job_id}/cancel")
async def cancel_job(job_id: str, caller: Submitter, context: Shared) -> JobStatus:
    """A queued job ends at once, and a running one when its worker has stored its logs."""
    await context.records.get(caller.tenant, job_id)
    await context.ledger.jobs.cancel(caller.tenant, job_id, actor=caller.name)
    return await context.records.status(await context.records.get(caller.tenant, job_id))


@router.get("/jobs")
async def list_jobs(
    caller: Member,
    context: Shared,
    state: State | None = None,
    label: Labels = [],  # noqa: B006
    batch: Annotated[str | None, Query(description="Only the jobs of the batch with this id")] = None,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> JobPage:
    """The jobs in the ledger, newest first, without output and artifacts. Read on while `next` is set."""
    matches = labelled(label)

    async def read(ids: list[str]) -> dict[str, JobStatus]:
        found = await context.ledger.jobs.read(caller.tenant, ids)
        wanted = (each for each in found.values() if each and state in (None, each.state) and matches(each))
        return {
            each.id: each.status(brief=True, export=await context.records.export(each)) for each in wanted
        }

    owner, index = caller.tenant, "jobs"
    if batch is not None:
        owner, index = (await context.ledger.batches.get(caller.tenant, batch)).id, "members"
    jobs, cursor = await page(context, owner, index, read, limit, cursor)
    return JobPage(jobs=jobs, next=cursor)

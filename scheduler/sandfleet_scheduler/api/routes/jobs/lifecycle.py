"""Submit, read, wait for, list, cancel and remove jobs."""

from datetime import UTC, datetime
from typing import Annotated, Literal

import structlog
from fastapi import APIRouter, Query, Response
from pydantic import Field
from starlette.convertors import StringConvertor, register_url_convertor

from sandfleet.models.fleet import Prune, Pruned
from sandfleet.models.results import CancelledPage, Export, JobPage, JobStatus, ResponseModel, State
from sandfleet.models.spec.fields import Short
from sandfleet.models.spec.job import JobSpec
from sandfleet.models.spec.validation import CString, RequestModel
from sandfleet.models.usage import parse_time
from sandfleet_store.ledger.connection import ms

from ....scheduling.removal import Pruner
from ...auth import Admin, Member, Submitter
from ...filters import WAITING, Labels, Search, WorkFilter, parse_labels
from ...headers import RequestId, Traceparent, creates
from ...long_polls import ended_jobs
from ...middleware.calls import take_turn
from ...paging import PAGE_BYTES, Cursor, Limit, page
from ...services import Admission, Shared


class _JobId(StringConvertor):
    regex = "(?!(?:wait|check|cancel)$)[^/]+"  # those paths are other routes'


register_url_convertor("job_id", _JobId())
router = APIRouter(tags=["jobs"])
log = structlog.get_logger()

_LONGEST_WAIT = 300
_CANCELLED_AT_ONCE = 200
_ENDED_SINCE = "Only jobs that ended then or later: a time in ISO 8601, or a duration before now"


class WaitFor(RequestModel):
    ids: list[Annotated[str, Field(pattern=r"^job_[a-z0-9_]{1,60}$")]] = Field(min_length=1, max_length=1000)
    wait: float = Field(0, ge=0, le=_LONGEST_WAIT, description="Seconds to wait for the first to end")


class CancelByLabel(RequestModel):
    labels: dict[Short, CString] = Field(min_length=1, max_length=64, description="All must match")
    cursor: str | None = Field(None, pattern=r"^[0-9]{1,15}$", description="The `next` of the answer before")


class Ended(ResponseModel):
    jobs: list[JobStatus]
    more: bool = Field(False, description="The page is full, so others of the jobs may have ended too")


@router.post("/jobs", **creates(JobStatus, "The job that this repeats"))
async def submit_job(
    spec: JobSpec,
    admission: Admission,
    services: Shared,
    response: Response,
    sandfleet_request_id: RequestId = None,
    traceparent: Traceparent = None,
) -> JobStatus:
    """Queue a job."""
    job, new = await admission.submit(spec, sandfleet_request_id, traceparent)
    if new:
        log.info("job accepted", job=job.id, tenant=job.tenant, traceparent=traceparent)
    response.status_code, response.headers["location"] = 201 if new else 200, f"/v1/jobs/{job.id}"
    return await services.records.status(job)


@router.post("/jobs/wait")
async def wait_for_jobs(request: WaitFor, caller: Member, services: Shared) -> Ended:
    """Those of the given jobs that have ended, as soon as there is one.

    An answer ends once it has 2 MiB. While `more` is true, ask again for the jobs that it lacks.
    """
    jobs, size, ids = [], 0, list(dict.fromkeys(request.ids))
    records = await ended_jobs(services.polls, services.backends, caller.tenant, ids, request.wait)
    for record in records:
        await take_turn()
        jobs.append(status := await services.records.status(record))
        if (size := size + len(status.model_dump_json())) >= PAGE_BYTES:
            break
    return Ended(jobs=jobs, more=max(size, sum(record.size for record in records)) >= PAGE_BYTES)


@router.post("/jobs/cancel")
async def cancel_jobs(request: CancelByLabel, caller: Submitter, services: Shared) -> CancelledPage:
    """Cancel the unfinished jobs that have all these labels. Ask again while `next` is set.

    The newest go first, so none starts because a job that it waits for has just been cancelled.
    """
    jobs, wanted = services.ledger.jobs, WorkFilter(request.labels.items())

    async def read(ids: list[str]) -> dict[str, str]:
        found = filter(None, (await jobs.read(caller.tenant, ids)).values())
        return {each.id: each.id for each in found if not each.done and wanted.matches(each)}

    indexes = services.ledger.indexes
    ids, cursor = await page(
        indexes, caller.tenant, "jobs", read, _CANCELLED_AT_ONCE, request.cursor, wanted.sieve
    )
    for job_id in ids:
        await take_turn()
        await jobs.cancel(caller.tenant, job_id, actor=caller.name)
    return CancelledPage(ids=ids, next=cursor)


@router.get("/jobs/{job_id:job_id}")
async def get_job(
    job_id: str,
    caller: Member,
    services: Shared,
    wait: Annotated[float, Query(ge=0, le=_LONGEST_WAIT, description="Seconds to wait for its end")] = 0,
) -> JobStatus:
    """One job, also after it has left the ledger for the archive."""
    ended = []
    if wait and job_id.startswith("job_"):
        ended = await ended_jobs(services.polls, services.backends, caller.tenant, [job_id], wait)
    record = ended[0] if ended else await services.records.get(caller.tenant, job_id)
    return await services.records.status(record, waiting=await services.view.why_waiting(record))


@router.post("/jobs/{job_id}/cancel")
async def cancel_job(job_id: str, caller: Submitter, services: Shared) -> JobStatus:
    """A queued job ends at once, and a running one when its worker has stored its logs."""
    await services.records.get(caller.tenant, job_id)
    await services.ledger.jobs.cancel(caller.tenant, job_id, actor=caller.name)
    return await services.records.status(await services.records.get(caller.tenant, job_id))


@router.get("/jobs")
async def list_jobs(
    caller: Member,
    services: Shared,
    state: Annotated[
        Literal[State, "waiting"] | None, Query(description="`waiting` is `held`, `queued` or `suspended`")
    ] = None,
    label: Labels = [],  # noqa: B006
    search: Search = "",
    export: Annotated[
        Export | None, Query(description="Only ended jobs with this verdict on their artifacts")
    ] = None,
    ended_since: Annotated[str | None, Query(description=_ENDED_SINCE, examples=["1h"])] = None,
    batch: Annotated[str | None, Query(description="Only the jobs of the batch with this id")] = None,
    counted: Annotated[
        bool, Query(description="With `batch`: only the jobs that its `counts` include")
    ] = False,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> JobPage:
    """The jobs in the ledger, newest first, without output and artifacts. Read on while `next` is set."""
    states = WAITING if state == "waiting" else state and (state,)
    since = (
        None
        if ended_since is None
        else ms(parse_time("ended_since", ended_since, datetime.now(UTC)).timestamp())
    )
    wanted = WorkFilter(parse_labels(label), search, states, export and "export", since)

    async def read(ids: list[str]) -> dict[str, JobStatus]:
        if batch and counted:
            standings = await services.ledger.batches.standings(batch, ids)
            ids = [id for id in ids if standings[id] == "last"]
        found = {}
        for job in filter(
            wanted.matches, filter(None, (await services.ledger.jobs.read(caller.tenant, ids)).values())
        ):
            verdict = await services.records.export(job)
            if not export or (verdict == export and job.done and job.has_result):
                found[job.id] = job.status(brief=True, export=verdict)
        return found

    owner, index = caller.tenant, "jobs"
    if batch is not None:
        owner, index = (await services.ledger.batches.get(caller.tenant, batch)).id, "members"
    jobs, cursor = await page(services.ledger.indexes, owner, index, read, limit, cursor, wanted.sieve)
    return JobPage(jobs=jobs, next=cursor)


@router.delete("/jobs/{job_id:job_id}", status_code=204)
async def remove_job(job_id: str, caller: Submitter, services: Shared) -> None:
    """Delete an ended job with its logs and artifacts. Its snapshot and its audit events stay."""
    await Pruner(services.backends, caller.tenant, caller.name).remove_job(job_id)


@router.post("/prune")
async def prune(request: Prune, caller: Admin, services: Shared) -> Pruned:
    """Delete the tenant's ended jobs, idle batches, unused uploads and cached build steps of that age."""
    return await Pruner(services.backends, caller.tenant, caller.name).prune(request.older_than)

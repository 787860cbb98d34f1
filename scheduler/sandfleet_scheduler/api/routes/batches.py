"""Open, fill, read and cancel batches."""

from dataclasses import replace
from functools import partial

import structlog
from fastapi import APIRouter, Response

from sandfleet.errors import SandfleetError
from sandfleet.models.batches import BatchPage, BatchSpec, BatchStatus, Items, Receipt, Refusal, Verdict
from sandfleet.models.spec import JobSpec
from sandfleet_store.ledger.jobs.jobs import Accepted
from sandfleet_store.ledger.jobs.submission import Submission

from ...admission.input_versions import with_input_versions
from ...admission.pipeline import REFUSALS, Admitter
from ..auth import Member, Submitter
from ..middleware.calls import take_turn
from ..paging import Cursor, Limit, page
from ..services import Services, Shared
from .jobs.submit import Traceparent

router = APIRouter(tags=["batches"])
log = structlog.get_logger()

_CANCELLED_AT_ONCE = 25  # steps, of some hundred jobs each; the scheduler does the rest


def _refused(index: int, error: SandfleetError) -> Refusal:
    return Refusal(index=index, code=error.code, detail=str(error), retry_after=error.retry_after)


async def _vet(context: Services, vetting: Admitter, tenant: str, job: JobSpec) -> Submission | str:
    """What was accepted once may not pass today. Then this is the id of the job that it repeats."""
    await take_turn()  # most jobs need no I/O, and hundreds of them would hold up other requests
    try:
        return await vetting.vet(job)
    except REFUSALS:
        if repeated := await context.ledger.jobs.repeated_by(tenant, job, None):
            return repeated
        raise


@router.post(
    "/batches", status_code=201, responses={200: {"model": BatchStatus, "description": "It goes on"}}
)
async def open_batch(spec: BatchSpec, caller: Submitter, context: Shared, response: Response) -> BatchStatus:
    """Make a batch, or continue the one of that name under these limits."""
    batch, new = await context.ledger.batches.open(caller.tenant, spec)
    response.status_code = 201 if new else 200
    response.headers["location"] = f"/v1/batches/{batch.id}"
    return batch


@router.post("/jobs/check")
async def check_jobs(request: Items, caller: Submitter, context: Shared) -> Verdict:
    """Find the first item that the fleet would refuse. Nothing is queued, and uploads need not exist yet."""
    vetting = Admitter(context, await context.tenant(caller.tenant), caller.name)
    for index, item in enumerate(request.items):
        try:
            await _vet(context, vetting, caller.tenant, item.job)
        except REFUSALS as error:
            return Verdict(refusal=_refused(index, error))
        if item.job.idempotency_key and (
            taken := await context.ledger.jobs.conflict(caller.tenant, item.job)
        ):
            return Verdict(refusal=_refused(index, taken))
    return Verdict()


@router.post("/batches/{batch_id}/jobs")
async def add_to_batch(
    batch_id: str, request: Items, caller: Submitter, context: Shared, traceparent: Traceparent
) -> Receipt:
    """Queue items in order, up to the first that is refused."""
    batch = await context.ledger.batches.get(caller.tenant, batch_id)
    vetting = Admitter(context, await context.tenant(caller.tenant), caller.name)
    vetted: list[Submission | str] = []
    error: SandfleetError | None = None
    try:
        for item in request.items:
            each = await _vet(context, vetting, caller.tenant, item.job)
            if isinstance(each, Submission):
                each = replace(each, occurrence=item.occurrence, traceparent=traceparent)
            vetted.append(each)
    except REFUSALS as refused:
        error = refused
    submissions = [each for each in vetted if isinstance(each, Submission)]
    if batch.name:  # only then can it be continued
        submissions = await with_input_versions(context.fleet.store, submissions)
    replies = await context.ledger.jobs.submit_all(caller.tenant, submissions, vetting.terms, batch_id)
    new = sum(isinstance(reply, Accepted) and reply.created is not None for reply in replies)
    log.info("jobs accepted", batch=batch_id, jobs=new, tenant=caller.tenant, traceparent=traceparent)
    ids: list[str] = []
    for each in vetted:
        reply = Accepted(each) if isinstance(each, str) else replies.pop(0)
        if isinstance(reply, SandfleetError):
            error = reply
            break
        ids.append(reply.id)
    return Receipt(ids=ids, refusal=_refused(len(ids), error) if error else None)


@router.get("/batches")
async def list_batches(
    caller: Member, context: Shared, limit: Limit = 100, cursor: Cursor = None
) -> BatchPage:
    """The tenant's batches, newest first."""
    read = partial(context.ledger.batches.read, caller.tenant)
    batches, cursor = await page(context, caller.tenant, "batches", read, limit, cursor)
    return BatchPage(batches=batches, next=cursor)


@router.get("/batches/{batch_id}")
async def get_batch(batch_id: str, caller: Member, context: Shared) -> BatchStatus:
    """One batch, with its jobs counted by state."""
    batch = await context.ledger.batches.get(caller.tenant, batch_id)
    if "queued" in batch.counts and not batch.counts.keys() & {"running", "suspended"}:
        return batch.model_copy(update={"blocked": await context.ledger.accounts.why_blocked(caller.tenant)})
    return batch


@router.post("/batches/{batch_id}/cancel")
async def cancel_batch(batch_id: str, caller: Submitter, context: Shared) -> BatchStatus:
    """Cancel its unfinished jobs. It takes no more until it is opened again."""
    batches = context.ledger.batches
    await batches.get(caller.tenant, batch_id)
    await batches.cancel(caller.tenant, batch_id, actor=caller.name)
    await batches.advance(_CANCELLED_AT_ONCE, batch_id)
    return await batches.get(caller.tenant, batch_id)

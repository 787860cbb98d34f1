"""Open, fill, read and cancel batches."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response

from sandfleet.models.batches import BatchPage, BatchSpec, BatchStatus, Items, Receipt, Verdict
from sandfleet.models.scores import BatchScores
from sandfleet.models.spec.fields import Short

from ..auth import Member, Submitter
from ..batch_scores import read_scores
from ..filters import Search, is_found
from ..headers import Traceparent, creates
from ..middleware.calls import take_turn
from ..middleware.large_json import validate_items
from ..paging import Cursor, Limit, page
from ..services import Admission, Shared

router = APIRouter(tags=["batches"], dependencies=[Depends(validate_items)])

_CANCELLED_AT_ONCE = 25  # steps, of some hundred jobs each; the scheduler does the rest


@router.post("/batches", **creates(BatchStatus, "It goes on"))
async def open_batch(
    spec: BatchSpec,
    caller: Submitter,
    services: Shared,
    response: Response,
    recount: Annotated[bool, Query(description="Count an ended item only once it is sent again")] = False,
) -> BatchStatus:
    """Make a batch, or continue the one of that name under these limits."""
    batch, new = await services.ledger.batches.open(caller.tenant, spec, recount=recount)
    response.status_code = 201 if new else 200
    response.headers["location"] = f"/v1/batches/{batch.id}"
    return batch


@router.post("/jobs/check")
async def check_jobs(request: Items, admission: Admission) -> Verdict:
    """Find the first item that the fleet would refuse. Nothing is queued, and uploads need not exist yet."""
    return Verdict(refusal=await admission.first_refusal(request.items, take_turn))


@router.post("/batches/{batch_id}/jobs")
async def add_to_batch(
    batch_id: str, request: Items, admission: Admission, traceparent: Traceparent = None
) -> Receipt:
    """Queue items in order, up to the first that is refused."""
    return await admission.submit_items(batch_id, request.items, traceparent, take_turn)


@router.get("/batches")
async def list_batches(
    caller: Member, services: Shared, search: Search = "", limit: Limit = 100, cursor: Cursor = None
) -> BatchPage:
    """The tenant's batches, newest first."""

    async def read(ids: list[str]) -> dict[str, BatchStatus]:
        found = await services.ledger.batches.read(caller.tenant, ids)
        return {id: batch for id, batch in found.items() if is_found(search, id, batch.name)}

    batches, cursor = await page(services.ledger.indexes, caller.tenant, "batches", read, limit, cursor)
    return BatchPage(batches=batches, next=cursor)


@router.get("/batches/{batch_id}")
async def get_batch(batch_id: str, caller: Member, services: Shared) -> BatchStatus:
    """One batch, with its jobs counted by state."""
    batch = await services.ledger.batches.get(caller.tenant, batch_id)
    if "queued" in batch.counts and not batch.counts.keys() & {"running", "suspended"}:
        return batch.model_copy(update={"blocked": await services.ledger.accounts.why_blocked(caller.tenant)})
    return batch


@router.get("/batches/{batch_id}/scores")
async def get_batch_scores(
    batch_id: str,
    caller: Member,
    services: Shared,
    group_by: Annotated[list[Short], Query(description="The name of a label", max_length=8)] = [],  # noqa: B006
) -> BatchScores:
    """The statistics of its graded jobs' scores, overall and by the values of labels."""
    batch = await services.ledger.batches.get(caller.tenant, batch_id)
    return await read_scores(services.ledger, caller.tenant, batch, group_by)


@router.post("/batches/{batch_id}/cancel")
async def cancel_batch(batch_id: str, caller: Submitter, services: Shared) -> BatchStatus:
    """Cancel its unfinished jobs. It takes no more until it is opened again."""
    batches = services.ledger.batches
    await batches.get(caller.tenant, batch_id)
    await batches.cancel(caller.tenant, batch_id, actor=caller.name)
    await batches.advance(_CANCELLED_AT_ONCE, batch_id)
    return await batches.get(caller.tenant, batch_id)

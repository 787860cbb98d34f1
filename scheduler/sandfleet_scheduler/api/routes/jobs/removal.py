"""Free a tenant's space before retention does."""

from fastapi import APIRouter

from sandfleet.errors import Conflict
from sandfleet.models.fleet import Prune, Pruned

from ....scheduling.removal import Pruner
from ...auth import Admin, Submitter
from ...services import Shared

router = APIRouter(tags=["jobs"])


@router.delete("/jobs/{job_id:job_id}", status_code=204)
async def remove_job(job_id: str, caller: Submitter, context: Shared) -> None:
    """Delete an ended job with its logs and artifacts. Its snapshot and its audit events stay."""
    record = await context.records.get(caller.tenant, job_id)
    if not record.done:
        raise Conflict(f"job {job_id} is still {record.state}; wait for it or cancel it, then remove it")
    await Pruner(context.fleet, caller.tenant, caller.name).remove_job(job_id)


@router.post("/prune")
async def prune(request: Prune, caller: Admin, context: Shared) -> Pruned:
    """Delete the tenant's ended jobs, idle batches, unused uploads and cached build steps of that age."""
    pruned = await Pruner(context.fleet, caller.tenant, caller.name).prune(request.older_than)
    noted = {"older_than": request.older_than, **pruned.model_dump(exclude={"more"})}
    await context.ledger.audit.note(caller.tenant, "tenant.pruned", caller.tenant, caller.name, **noted)
    return pruned

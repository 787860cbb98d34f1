"""Approve or reject what a tenant's rules hold."""

from fastapi import APIRouter, Response

from sandfleet.errors import Conflict, Forbidden
from sandfleet.models.policy import Decision
from sandfleet.models.results import JobStatus
from sandfleet.models.sandboxes import SandboxSpec, SandboxStatus
from sandfleet.models.spec import JobSpec
from sandfleet.models.templates import BuildSpec
from sandfleet_store.ledger.jobs.approvals import Verdict
from sandfleet_store.ledger.jobs.record import JobRecord

from ..auth import Approver, Caller
from ..services import Services, Shared

router = APIRouter(tags=["approvals"])


async def _decide(
    context: Services, caller: Caller, kind: str, id: str, verdict: Verdict, decision: Decision | None
) -> JobRecord:
    record, decision = await context.records.get(caller.tenant, id, kind), decision or Decision()
    if record.actor == caller.name:
        raise Forbidden(f"{id} was submitted with this very token, so someone else must decide on it")
    approvals = context.ledger.approvals
    # Where both are held, a second approval of the run must not release artifacts that nobody has seen.
    only_export = record.export and not record.held
    if decision.what == "artifacts" or (only_export and not decision.what):
        if not (record.done and record.export):
            why = "it has not ended" if record.export else "no rule holds them"
            raise Conflict(f"there is nothing to decide about the artifacts of {id}: {why}")
        keep = context.settings.keep_jobs + context.settings.archive_after
        stands: str | None = await approvals.decide_export(
            caller.tenant, id, verdict, caller.name, decision.note, keep
        )
    else:
        stands = await approvals.decide(id, verdict, caller.name, decision.note)
    if stands != verdict:
        raise Conflict(f"{id} was {stands} already" if stands else f"{id} is not held")
    return await context.records.get(caller.tenant, id, kind)


async def _spec(context: Services, caller: Caller, kind: str, id: str) -> Response:
    record = await context.records.get(caller.tenant, id, kind)
    whole = await context.ledger.jobs.find(caller.tenant, record.id, whole=True)
    whole = whole or await context.records.get(caller.tenant, id, kind)  # from the archive
    return Response(whole.spec, media_type="application/json")


@router.get("/jobs/{job_id}/spec", response_model=JobSpec | BuildSpec)
async def get_job_spec(job_id: str, caller: Approver, context: Shared) -> Response:
    """All that was submitted, with `env`, `files` and `stdin`."""
    return await _spec(context, caller, "job", job_id)


@router.get("/sandboxes/{sandbox_id}/spec", response_model=SandboxSpec)
async def get_sandbox_spec(sandbox_id: str, caller: Approver, context: Shared) -> Response:
    """All that was submitted."""
    return await _spec(context, caller, "sandbox", sandbox_id)


@router.post("/jobs/{job_id}/approve")
async def approve_job(
    job_id: str, caller: Approver, context: Shared, decision: Decision | None = None
) -> JobStatus:
    """Let a held job run, or let the held artifacts of an ended one be downloaded."""
    return await context.records.status(await _decide(context, caller, "job", job_id, "approved", decision))


@router.post("/jobs/{job_id}/reject")
async def reject_job(
    job_id: str, caller: Approver, context: Shared, decision: Decision | None = None
) -> JobStatus:
    """Cancel a held job, or keep the held artifacts of an ended one from everybody."""
    return await context.records.status(await _decide(context, caller, "job", job_id, "rejected", decision))


@router.post("/sandboxes/{sandbox_id}/approve")
async def approve_sandbox(
    sandbox_id: str, caller: Approver, context: Shared, decision: Decision | None = None
) -> SandboxStatus:
    """Let a held sandbox start."""
    return (await _decide(context, caller, "sandbox", sandbox_id, "approved", decision)).sandbox_status()


@router.post("/sandboxes/{sandbox_id}/reject")
async def reject_sandbox(
    sandbox_id: str, caller: Approver, context: Shared, decision: Decision | None = None
) -> SandboxStatus:
    """Destroy a held sandbox."""
    return (await _decide(context, caller, "sandbox", sandbox_id, "rejected", decision)).sandbox_status()

"""Approve or reject what a tenant's rules hold."""

from fastapi import APIRouter, Response

from sandfleet.models.policy import Decision
from sandfleet.models.results import JobStatus
from sandfleet.models.sandboxes import SandboxSpec, SandboxStatus
from sandfleet.models.spec import JobSpec
from sandfleet.models.templates import BuildSpec
from sandfleet_store.backends import Backends
from sandfleet_store.ledger.jobs.approvals import Verdict
from sandfleet_store.ledger.jobs.record import JobRecord

from ...admission.approvals import decide
from ..auth import Approver, Caller
from ..services import Shared

router = APIRouter(tags=["approvals"])


async def _decide(
    backends: Backends, caller: Caller, kind: str, id: str, verdict: Verdict, decision: Decision | None
) -> JobRecord:
    record = await backends.records.get(caller.tenant, id, kind)
    await decide(backends, record, caller.name, verdict, decision or Decision())
    return await backends.records.get(caller.tenant, id, kind)


@router.get("/jobs/{job_id}/spec", response_model=JobSpec | BuildSpec)
async def get_job_spec(job_id: str, caller: Approver, services: Shared) -> Response:
    """All that was submitted, with `env`, `files` and `stdin`."""
    job = await services.records.get(caller.tenant, job_id, whole=True)
    return Response(job.spec, media_type="application/json")


@router.get("/sandboxes/{sandbox_id}/spec", response_model=SandboxSpec)
async def get_sandbox_spec(sandbox_id: str, caller: Approver, services: Shared) -> Response:
    """All that was submitted."""
    sandbox = await services.records.get(caller.tenant, sandbox_id, "sandbox", whole=True)
    return Response(sandbox.spec, media_type="application/json")


@router.post("/jobs/{job_id}/approve")
async def approve_job(
    job_id: str, caller: Approver, services: Shared, decision: Decision | None = None
) -> JobStatus:
    """Let a held job run, or let the held artifacts of an ended one be downloaded."""
    job = await _decide(services.backends, caller, "job", job_id, "approved", decision)
    return await services.records.status(job)


@router.post("/jobs/{job_id}/reject")
async def reject_job(
    job_id: str, caller: Approver, services: Shared, decision: Decision | None = None
) -> JobStatus:
    """Cancel a held job, or keep the held artifacts of an ended one from everybody."""
    job = await _decide(services.backends, caller, "job", job_id, "rejected", decision)
    return await services.records.status(job)


@router.post("/sandboxes/{sandbox_id}/approve")
async def approve_sandbox(
    sandbox_id: str, caller: Approver, services: Shared, decision: Decision | None = None
) -> SandboxStatus:
    """Let a held sandbox start, or let its owner make its held change."""
    sandbox = await _decide(services.backends, caller, "sandbox", sandbox_id, "approved", decision)
    return sandbox.sandbox_status()


@router.post("/sandboxes/{sandbox_id}/reject")
async def reject_sandbox(
    sandbox_id: str, caller: Approver, services: Shared, decision: Decision | None = None
) -> SandboxStatus:
    """Destroy a held sandbox, or refuse its held change."""
    sandbox = await _decide(services.backends, caller, "sandbox", sandbox_id, "rejected", decision)
    return sandbox.sandbox_status()

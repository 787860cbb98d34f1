"""Read, and approve or reject, what a tenant's rules hold."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from sandfleet.errors import NotFound
from sandfleet.models.policy import Decision
from sandfleet.models.results import JobStatus
from sandfleet.models.sandboxes import SandboxSpec, SandboxStatus
from sandfleet.models.spec.job import JobSpec
from sandfleet.models.spec.units import MIB
from sandfleet.models.templates import BuildSpec
from sandfleet_store.backends import Backends
from sandfleet_store.ledger.jobs.approvals import Verdict
from sandfleet_store.ledger.jobs.record import JobRecord

from ...admission.approvals import decide
from ..auth import Approver, Caller
from ..services import Shared
from ..streams import BYTES, INERT, streamed, streaming
from .uploads import Hash

router = APIRouter(tags=["approvals"])

Offset = Annotated[int, Query(ge=0, le=2**50, description="The bytes to skip")]
Size = Annotated[
    int | None,
    Query(
        ge=1, le=4 * MIB, description="The most bytes to send, which are then not checked against the hash"
    ),
]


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


async def _upload(
    backends: Backends, caller: Caller, record: JobRecord, sha256: str, offset: int, size: int | None
) -> Response:
    name = record.uploads.get(sha256)
    if not name and record.grader:
        name = (await backends.records.get(caller.tenant, record.grader)).uploads.get(sha256)
    if not name:
        raise NotFound(f"{record.id} reads no upload {sha256}")
    if current := await backends.ledger.inventory.upload(caller.tenant, sha256):
        name = current.object  # another, if it was damaged and has been sent again
    if not (stored := await backends.store.stat(name)):
        raise NotFound(f"the upload {sha256} of {record.id} is no longer stored")
    await backends.ledger.audit.note(caller.tenant, "input.read", record.id, caller.name, sha256=sha256)
    left = max(stored.size - offset, 0)
    if size:
        data = await backends.store.read_range(name, offset, min(size, left))
        return Response(data, media_type=BYTES, headers=INERT)
    headers = {"content-length": str(left), "content-disposition": f"attachment; filename={sha256}"}
    return await streamed(backends.store.read(name, offset=offset, sha256=sha256), headers=headers)


@router.get("/jobs/{job_id}/uploads/{sha256}", **streaming(BYTES))
async def get_job_upload(
    job_id: str, sha256: Hash, caller: Approver, services: Shared, offset: Offset = 0, size: Size = None
) -> Response:
    """The bytes of an upload that its spec names: an input, its `stdin`, its grader's, or a build's."""
    job = await services.records.get(caller.tenant, job_id)
    return await _upload(services.backends, caller, job, sha256, offset, size)


@router.get("/sandboxes/{sandbox_id}/uploads/{sha256}", **streaming(BYTES))
async def get_sandbox_upload(
    sandbox_id: str, sha256: Hash, caller: Approver, services: Shared, offset: Offset = 0, size: Size = None
) -> Response:
    """The bytes of an upload among its inputs."""
    sandbox = await services.records.get(caller.tenant, sandbox_id, "sandbox")
    return await _upload(services.backends, caller, sandbox, sha256, offset, size)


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

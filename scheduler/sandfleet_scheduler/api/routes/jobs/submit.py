"""Admit a job or a sandbox."""

import re
from dataclasses import replace
from typing import Annotated

import structlog
from fastapi import APIRouter, Depends, Header, Response

from sandfleet.models.results import JobStatus
from sandfleet.models.spec import JobSpec, MachineSpec
from sandfleet_store.ledger.jobs.record import JobRecord

from ....admission.pipeline import REFUSALS, Admitter
from ...auth import Caller, Submitter
from ...services import Services, Shared

router = APIRouter(tags=["jobs"])
log = structlog.get_logger()

# W3C Trace Context asks that a malformed header be ignored, not refused.
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_REQUEST_ID = (
    "A random value. Repeating it within 15 minutes has the effect of one request, so a retry is safe"
)
RequestId = Annotated[str | None, Header(max_length=128, description=_REQUEST_ID)]


async def _traceparent(
    traceparent: Annotated[str | None, Header(description="W3C Trace Context")] = None,
) -> str | None:
    return traceparent if traceparent and _TRACEPARENT.fullmatch(traceparent) else None


Traceparent = Annotated[str | None, Depends(_traceparent)]


@router.post(
    "/jobs",
    status_code=201,
    responses={200: {"model": JobStatus, "description": "The job that this repeats"}},
)
async def submit_job(
    spec: JobSpec,
    caller: Submitter,
    context: Shared,
    response: Response,
    traceparent: Traceparent,
    sandfleet_request_id: RequestId = None,
) -> JobStatus:
    """Queue a job."""
    accepted = await admit(context, caller, spec, sandfleet_request_id, traceparent)
    if isinstance(accepted, str):
        response.status_code = 200
        accepted = await context.records.get(caller.tenant, accepted)
    else:
        log.info("job accepted", job=accepted.id, tenant=caller.tenant, traceparent=traceparent)
    response.headers["location"] = f"/v1/jobs/{accepted.id}"
    return await context.records.status(accepted)


async def admit(
    context: Services,
    caller: Caller,
    spec: MachineSpec,
    request_id: str | None,
    traceparent: str | None = None,
) -> JobRecord | str:
    """Queue a job or a sandbox under the same rules. Return its record, or the id that this repeats."""
    try:
        vetting = Admitter(context, await context.tenant(caller.tenant), caller.name)
        submission = replace(await vetting.vet(spec), request_id=request_id, traceparent=traceparent)
        return await context.ledger.jobs.enter(caller.tenant, submission, vetting.terms)
    except REFUSALS:  # what was accepted once may not pass today
        if repeated := await context.ledger.jobs.repeated_by(caller.tenant, spec, request_id):
            return repeated
        raise

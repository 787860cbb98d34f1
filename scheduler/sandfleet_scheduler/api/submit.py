"""Admit a job."""

import re
from typing import Annotated

import structlog
from fastapi import APIRouter, Header, Response

from sandfleet._errors import Forbidden, InvalidRequest
from sandfleet._results import JobStatus
from sandfleet._spec import S3, JobSpec
from sandfleet_store.ledger.jobs import Terms
from sandfleet_store.ledger.tenants import Tenant
from sandfleet_store.ledger.view import Room, Share
from sandfleet_templates import stock

from ..waiting import over_quota, too_large
from .auth import Submitter
from .context import Context, Shared

router = APIRouter(tags=["jobs"])
log = structlog.get_logger()

# W3C Trace Context asks that a malformed header be ignored, not refused.
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_REQUEST_ID = "A random value. Repeating it within 15 minutes gives the same job, so a retry is safe"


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
    sandfleet_request_id: Annotated[str | None, Header(max_length=128, description=_REQUEST_ID)] = None,
    traceparent: Annotated[str | None, Header(description="W3C Trace Context")] = None,
) -> JobStatus:
    """Queue a job."""
    settings = context.settings
    name, version = stock.resolve(spec.template)
    need = Room(1, spec.cpus, spec.memory, spec.disk)
    tenant = await context.ledger.tenants.get(caller.tenant)
    assert tenant is not None  # tenants are never removed
    _check_rules(tenant, spec, need, settings.need("store_url"))
    await _check_fits(context, need)
    traceparent = traceparent if traceparent and _TRACEPARENT.fullmatch(traceparent) else None
    remember = min(settings.idempotency_window, settings.keep_jobs)  # a key must not outlive its job
    terms = Terms(settings.retry_backoff, remember, settings.replicas)
    accepted = await context.ledger.jobs.submit(
        tenant.name,
        spec,
        f"{name}@{version}",
        terms,
        request_id=sandfleet_request_id,
        traceparent=traceparent,
    )
    if isinstance(accepted, str):
        response.status_code = 200
        accepted = await context.records.get(tenant.name, accepted)
    else:
        log.info("job accepted", job=accepted.id, tenant=tenant.name, traceparent=traceparent)
    response.headers["location"] = f"/v1/jobs/{accepted.id}"
    return await context.records.status(accepted)


def _check_rules(tenant: Tenant, spec: JobSpec, need: Room, store_url: str) -> None:
    rules = tenant.rules
    if spec.priority > rules.max_priority:
        raise Forbidden(
            f"tenant {tenant.name} may use priorities up to {rules.max_priority}, not {spec.priority}"
        )
    if cause := over_quota(tenant.name, Share(max_cpus=rules.max_cpus, max_memory=rules.max_memory), need):
        raise Forbidden(f"the job could never start: {cause}")
    own = store_url.rstrip("/") + "/"
    for source in (item.source for item in spec.inputs if item.source.startswith(S3)):
        if not source.startswith(tuple(rules.s3_prefixes)):
            raise Forbidden(
                f"tenant {tenant.name} may not read {source}; an operator can grant a prefix with "
                f"`sandfleet tenant set {tenant.name} --s3-prefix s3://BUCKET/PREFIX/`"
            )
        # No grant opens the fleet's own store, which holds every tenant's jobs.
        if source.startswith(own) or (source.endswith("/") and own.startswith(source)):
            raise Forbidden(f"{source} overlaps the fleet's own object store, which no job may read")


async def _check_fits(context: Context, need: Room) -> None:
    if any(host.capacity.holds(need) for host in (await context.view(max_age=1.0)).hosts):
        return
    hosts = (await context.view()).hosts  # a worker may just have joined
    if any(host.state != "offline" for host in hosts) and (cause := too_large(need, hosts)):
        raise InvalidRequest(f"the job is too large for this fleet: {cause}")

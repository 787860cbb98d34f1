"""Admit a job or a sandbox."""

import re
from typing import Annotated

import structlog
from fastapi import APIRouter, Header, Response

from sandfleet._errors import Conflict, Forbidden, InvalidRequest, NotFound
from sandfleet._results import JobStatus
from sandfleet._spec import S3, JobSpec, MachineSpec
from sandfleet._templates import BuildSpec
from sandfleet_store.ledger.jobs import Terms
from sandfleet_store.ledger.record import Record
from sandfleet_store.ledger.tenants import Tenant
from sandfleet_store.ledger.view import Room, Share

from ..waiting import networkless, over_quota, too_large
from .admission import judge
from .auth import Caller, Submitter
from .context import Context, Shared
from .origins import check_snapshot_quota, resolve

router = APIRouter(tags=["jobs"])
log = structlog.get_logger()

# W3C Trace Context asks that a malformed header be ignored, not refused.
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_REQUEST_ID = (
    "A random value. Repeating it within 15 minutes has the effect of one request, so a retry is safe"
)
RequestId = Annotated[str | None, Header(max_length=128, description=_REQUEST_ID)]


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
    sandfleet_request_id: RequestId = None,
    traceparent: Annotated[str | None, Header(description="W3C Trace Context")] = None,
) -> JobStatus:
    """Queue a job."""
    traceparent = traceparent if traceparent and _TRACEPARENT.fullmatch(traceparent) else None
    accepted = await admit(context, caller, spec, sandfleet_request_id, traceparent)
    if isinstance(accepted, str):
        response.status_code = 200
        accepted = await context.records.get(caller.tenant, accepted)
    else:
        log.info("job accepted", job=accepted.id, tenant=caller.tenant, traceparent=traceparent)
    response.headers["location"] = f"/v1/jobs/{accepted.id}"
    return await context.records.status(accepted)


async def tenant_of(context: Context, name: str) -> Tenant:
    tenant = await context.ledger.tenants.get(name)
    assert tenant is not None  # tenants are never removed
    return tenant


async def admit(
    context: Context,
    caller: Caller,
    spec: MachineSpec,
    request_id: str | None,
    traceparent: str | None = None,
) -> Record | str:
    """Queue a job or a sandbox under the same rules. Return its record, or the id that this repeats."""
    try:
        return await _admit(context, caller, spec, request_id, traceparent)
    except (Conflict, Forbidden, InvalidRequest, NotFound):  # what was accepted once may not pass today
        if repeated := await context.ledger.jobs.repeated_by(caller.tenant, spec, request_id):
            return repeated
        raise


async def _admit(
    context: Context, caller: Caller, given: MachineSpec, request_id: str | None, traceparent: str | None
) -> Record | str:
    settings, tenant = context.settings, await tenant_of(context, caller.tenant)
    origin = await resolve(context, tenant.name, given)
    spec, template = origin.spec, origin.template
    need = Room(1, spec.cpus, spec.memory, spec.disk)
    _check_rules(tenant, spec, need, settings.need("store_url"))
    if not isinstance(spec, JobSpec) or spec.after != "destroy" or isinstance(spec, BuildSpec):
        await check_snapshot_quota(context, tenant)
    admission = await judge(context, tenant, caller.name, spec, template, origin.grant)
    await _check_fits(context, need)
    if spec.network:
        await _check_network(context)
    remember = min(settings.idempotency_window, settings.keep_jobs)  # a key must not outlive its job
    terms = Terms(settings.retry_backoff, remember, settings.replicas, settings.keep_snapshots)
    return await context.ledger.jobs.submit(
        tenant.name,
        spec,
        template,
        terms,
        request_id=request_id,
        traceparent=traceparent,
        source=origin.source,
        admission=admission,
        versions=origin.versions,
        given=given,
    )


def _check_rules(tenant: Tenant, spec: MachineSpec, need: Room, store_url: str) -> None:
    rules = tenant.rules
    if spec.priority > rules.max_priority:
        raise Forbidden(
            f"tenant {tenant.name} may use priorities up to {rules.max_priority}, not {spec.priority}"
        )
    if cause := over_quota(tenant.name, Share(max_cpus=rules.max_cpus, max_memory=rules.max_memory), need):
        raise Forbidden(f"the job could never start: {cause}")
    own = store_url.rstrip("/") + "/"
    inputs = spec.inputs if isinstance(spec, JobSpec) else []
    for source in (item.source for item in inputs if item.source.startswith(S3)):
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


async def _check_network(context: Context) -> None:
    if any(host.network and host.state != "offline" for host in (await context.view(max_age=1.0)).hosts):
        return
    if networkless((await context.view()).hosts):
        raise InvalidRequest(
            "no worker can give guests a network, which needs a worker that runs as root with /dev/net/tun; "
            "`sandfleet doctor` on a worker's host names the cause"
        )

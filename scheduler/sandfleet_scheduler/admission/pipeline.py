"""Everything that a job or a sandbox must pass before it is queued."""

import math

from sandfleet.errors import Conflict, Forbidden, InvalidRequest, NotFound
from sandfleet.models.spec import S3, JobSpec, MachineSpec
from sandfleet.models.templates import BuildSpec
from sandfleet_store.input_paths import path_conflict
from sandfleet_store.ledger.accounts.tenants import Tenant
from sandfleet_store.ledger.jobs.submission import Submission, SubmitSettings
from sandfleet_store.ledger.scheduling.view import ResourceVector, Share

from ..api.services import Services
from ..scheduling.wait_reasons import networkless, over_quota, too_large
from .pin import PinnedTemplate
from .policy import judge
from .resolve import check_snapshot_quota, resolve

REFUSALS = Conflict, Forbidden, InvalidRequest, NotFound


class Admitter:
    """For one request. What its jobs have in common is looked up once."""

    def __init__(self, context: Services, tenant: Tenant, actor: str) -> None:
        self._context, self._tenant, self._actor = context, tenant, actor
        self._pins: dict[str, PinnedTemplate] = {}
        self._fitting: set[ResourceVector] = set()
        settings = context.settings
        remember = min(settings.idempotency_window, settings.keep_jobs)  # a key must not outlive its job
        self.terms = SubmitSettings(
            settings.retry_backoff,
            remember,
            settings.replicas,
            settings.keep_snapshots,
            settings.keep_jobs,
            keep_sandboxes=min(settings.keep_sandboxes, tenant.rules.policy.lifetime or math.inf),
        )

    async def vet(self, given: MachineSpec) -> Submission:
        context, tenant = self._context, self._tenant
        origin = await resolve(context, tenant.name, given, self._pins)
        spec, template = origin.spec, origin.template
        need = ResourceVector(1, spec.cpus, spec.memory, spec.disk)
        _check_rules(tenant, spec, need, context.settings.need("store_url"))
        if not isinstance(spec, JobSpec) or spec.after != "destroy" or isinstance(spec, BuildSpec):
            await check_snapshot_quota(context, tenant)
        admission = await judge(
            context, tenant, self._actor, spec, template, origin.grant, origin.source.snapshot
        )
        if need not in self._fitting:
            await _check_fits(context, need)
            self._fitting.add(need)
        if spec.network:
            await _check_network(context)
        return Submission(spec, template, origin.source, admission, origin.versions, given)


def _check_rules(tenant: Tenant, spec: MachineSpec, need: ResourceVector, store_url: str) -> None:
    rules = tenant.rules
    if spec.priority > rules.max_priority:
        raise Forbidden(
            f"tenant {tenant.name} may use priorities up to {rules.max_priority}, not {spec.priority}"
        )
    if cause := over_quota(tenant.name, Share(max_cpus=rules.max_cpus, max_memory=rules.max_memory), need):
        raise Forbidden(f"the job could never start: {cause}")
    if isinstance(spec, JobSpec) and (cause := path_conflict(spec)):
        raise InvalidRequest(cause)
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


async def _check_fits(context: Services, need: ResourceVector) -> None:
    if any(host.capacity.holds(need) for host in (await context.view(max_age=1.0)).hosts):
        return
    hosts = (await context.view()).hosts  # a worker may just have joined
    if any(host.state != "offline" for host in hosts) and (cause := too_large(need, hosts)):
        raise InvalidRequest(f"the job is too large for this fleet: {cause}")


async def _check_network(context: Services) -> None:
    if any(host.network and host.state != "offline" for host in (await context.view(max_age=1.0)).hosts):
        return
    if networkless((await context.view()).hosts):
        raise InvalidRequest(
            "no worker can give guests a network, which needs a worker that runs as root with /dev/net/tun; "
            "`sandfleet doctor` on a worker's host names the cause"
        )

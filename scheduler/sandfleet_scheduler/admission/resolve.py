"""What `from` brings to a job or a sandbox, and whether its tenant may store another snapshot."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar, cast

from sandfleet.errors import Conflict, Forbidden, InvalidRequest
from sandfleet.models.spec import MachineSpec
from sandfleet.models.templates import BuildSpec
from sandfleet.models.units import format_size
from sandfleet_store.ledger.accounts.tenants import Tenant
from sandfleet_store.ledger.jobs.record import JobRecord
from sandfleet_store.ledger.jobs.submission import StartSource
from sandfleet_store.ledger.scheduling.view import LaneKey
from sandfleet_store.policy import Grant

from ..api.services import Services
from ..scheduling.wait_reasons import incompatible
from .pin import PinnedTemplate, pin

Spec = TypeVar("Spec", bound=MachineSpec)


@dataclass(frozen=True)
class ResolvedSpec(Generic[Spec]):
    spec: Spec  # with the size that it inherits
    template: str  # pinned
    source: StartSource = field(default_factory=StartSource)
    grant: Grant | None = None  # of what it starts from
    versions: dict[str, str] = field(default_factory=dict)  # the tenant's own that it holds


async def resolve(
    context: Services, tenant: str, spec: Spec, pins: dict[str, PinnedTemplate]
) -> ResolvedSpec[Spec]:
    """`pins` remembers templates from one call to the next."""
    if isinstance(spec, BuildSpec):
        bases = {name: await pin(context, tenant, ref) for name, ref in spec.bases.items()}
        pinned = spec.model_copy(update={"bases": {name: base.ref for name, base in bases.items()}})
        return ResolvedSpec(cast(Spec, pinned), spec.template, versions=_held(bases.values()))
    if spec.from_ is None:
        template = pins[spec.template] = pins.get(spec.template) or await pin(context, tenant, spec.template)
        return ResolvedSpec(spec, template.ref, versions=_held([template]))
    if spec.from_.startswith("job_"):
        parent = await context.records.get(tenant, spec.from_)
        shape, grant = parent.lane, parent.grant
        source = _source(parent)
    else:
        source = StartSource(spec.from_)
    if source.snapshot:
        snapshot = await context.ledger.snapshots.get(tenant, source.snapshot)
        shape, grant = snapshot.shape, snapshot.grant
        if snapshot.disk_only:  # a rescued disk, which has no memory
            spec = spec.model_copy(update={"disk_only": True})
        if not spec.disk_only and (cause := incompatible(snapshot, (await context.view()).hosts)):
            raise Conflict(f"{cause}; `disk_only` boots its files afresh")
    return ResolvedSpec(_slowed(_inherit(spec, shape), grant), shape.template, source, grant)


def _source(parent: JobRecord) -> StartSource:
    return StartSource(parent.snapshot, parent.id, parent.state if parent.done else None, parent.after)


def _held(templates: Iterable[PinnedTemplate]) -> dict[str, str]:
    return {each.ref: each.version.id for each in templates if each.version}


def _slowed(spec: Spec, parent: Grant) -> Spec:
    rates = {name: [getattr(each, name) for each in (spec, parent)] for name in ("network_rate", "disk_rate")}
    return spec.model_copy(
        update={name: min(filter(None, both), default=None) for name, both in rates.items()}
    )


def _inherit(spec: Spec, shape: LaneKey) -> Spec:
    inherited = {name: getattr(shape, name) for name in ("template", "cpus", "memory", "disk")}
    for name, value in inherited.items():
        given = getattr(spec, name)
        if name in spec.model_fields_set and given not in (value, str(value).partition("@")[0]):
            show = format_size if name in ("memory", "disk") else str
            raise InvalidRequest(
                f"{name}: {spec.from_} has {show(value)}, not {show(given)}; leave it out to inherit it"
            )
    return spec.model_copy(update=inherited)


async def check_snapshot_quota(context: Services, tenant: Tenant) -> None:
    """For work that will make a snapshot. A sandbox's own freeze is never refused: that would lose work."""
    if cause := await context.ledger.snapshots.over_quota(tenant):
        raise Forbidden(f"{cause}; remove some with `sandfleet snapshot remove`, or destroy sandboxes")


async def check_room_for_snapshot(context: Services, tenant: Tenant) -> None:
    """For one that is asked for now. A submit meets `max_stored` in the ledger."""
    await check_snapshot_quota(context, tenant)
    if full := await context.ledger.accounts.stored_quota_error(tenant.name):
        raise full

"""What `from` brings to a job or a sandbox, and whether its tenant may store another snapshot."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from sandfleet._errors import Conflict, Forbidden, InvalidRequest
from sandfleet._spec import MachineSpec
from sandfleet._units import MIB, format_size
from sandfleet_store.ledger.jobs import Source
from sandfleet_store.ledger.tenants import Tenant
from sandfleet_store.ledger.view import LaneKey
from sandfleet_store.policy import Grant
from sandfleet_templates import stock

from ..waiting import incompatible
from .context import Context

Spec = TypeVar("Spec", bound=MachineSpec)


@dataclass(frozen=True)
class Resolved(Generic[Spec]):
    spec: Spec  # with the size that it inherits
    template: str  # pinned
    source: Source = field(default_factory=Source)
    grant: Grant | None = None  # of what it starts from


async def resolve(context: Context, tenant: str, spec: Spec) -> Resolved[Spec]:
    if spec.from_ is None:
        return Resolved(spec, "{}@{}".format(*stock.resolve(spec.template)))
    if spec.from_.startswith("job_"):
        parent = await context.records.get(tenant, spec.from_)
        shape, grant = LaneKey.decode(parent.fields["lane"]), parent.fields["grant"]
        source = Source(parent.fields.get("snapshot"), parent.id)
    else:
        source = Source(spec.from_)
    if source.snapshot:
        snapshot = await context.ledger.snapshots.get(tenant, source.snapshot)
        shape, grant = snapshot.shape, snapshot.fields["grant"]
        if not spec.disk_only and (cause := incompatible(snapshot, (await context.view()).hosts)):
            raise Conflict(f"{cause}; `disk_only` boots its files afresh")
    return Resolved(_inherit(spec, shape), shape.template, source, Grant.model_validate_json(grant))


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


async def check_snapshot_quota(context: Context, tenant: Tenant) -> None:
    """For work that will make a snapshot. A freeze itself is never refused: that would lose work."""
    rules, advice = tenant.rules, "remove some with `sandfleet snapshot remove`, or destroy sandboxes"
    if await context.ledger.snapshots.count(tenant.name) >= rules.max_snapshots:
        raise Forbidden(
            f"tenant {tenant.name} has all the {rules.max_snapshots} snapshots of its quota; {advice}"
        )
    if rules.max_snapshot_size is not None and tenant.snapshot_bytes >= rules.max_snapshot_size * MIB:
        quota = format_size(rules.max_snapshot_size)
        raise Forbidden(f"the snapshots of tenant {tenant.name} fill its quota of {quota}; {advice}")

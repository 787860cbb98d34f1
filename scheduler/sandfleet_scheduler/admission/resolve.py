"""The first step of admission: what `from` stands for, and what the spec inherits from it."""

from typing import NamedTuple

from sandfleet.errors import Conflict, InvalidRequest
from sandfleet.models.spec.machine import MachineSpec
from sandfleet.models.spec.units import format_size
from sandfleet_store.ledger.jobs.submission import StartSource
from sandfleet_store.ledger.scheduling.view import LaneKey
from sandfleet_store.ledger.storage.snapshots import Snapshots
from sandfleet_store.policy import Grant
from sandfleet_store.records import Records

from ..scheduling.fleet_view import FleetView
from ..scheduling.wait_reasons import incompatible


class ResolvedSpec(NamedTuple):
    spec: MachineSpec  # with the template, size and rates that it inherits
    source: StartSource
    grant: Grant | None = None  # of what it starts from


async def resolve(
    spec: MachineSpec, tenant: str, records: Records, snapshots: Snapshots, view: FleetView
) -> ResolvedSpec:
    if spec.from_ is None:
        return ResolvedSpec(spec, StartSource())
    source = StartSource(spec.from_)
    if spec.from_.startswith("job_"):
        parent = await records.get(tenant, spec.from_)
        shape, grant = parent.lane, parent.grant
        source = StartSource(parent.snapshot, parent.id)
    if source.snapshot:
        snapshot = await snapshots.get(tenant, source.snapshot)
        shape, grant = snapshot.shape, snapshot.grant
        if snapshot.disk_only:  # a rescued disk, which has no memory
            spec = spec.model_copy(update={"disk_only": True})
        if not spec.disk_only and (cause := incompatible(snapshot, (await view.read()).hosts)):
            raise Conflict(f"{cause}; `disk_only` boots its files afresh")
    return ResolvedSpec(_inherit(spec, shape, grant), source, grant)


def _inherit(spec: MachineSpec, shape: LaneKey, grant: Grant) -> MachineSpec:
    inherited = {name: getattr(shape, name) for name in ("template", "cpus", "memory", "disk")}
    for name, value in inherited.items():
        given = getattr(spec, name)
        if name in spec.model_fields_set and given not in (value, str(value).partition("@")[0]):
            show = format_size if name in ("memory", "disk") else str
            raise InvalidRequest(
                f"{name}: {spec.from_} has {show(value)}, not {show(given)}; leave it out to inherit it"
            )
    for rate in ("network_rate", "disk_rate"):
        inherited[rate] = min(filter(None, (getattr(spec, rate), getattr(grant, rate))), default=None)
    return spec.model_copy(update=inherited)

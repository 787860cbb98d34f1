"""Admits a change of a sandbox that exists, by the rules for creating it as it would then be."""

from sandfleet.errors import Conflict, Forbidden, InvalidRequest
from sandfleet.models.sandboxes import HeldChange, Reset, SandboxSpec
from sandfleet.models.spec.network import Network
from sandfleet_store import policy
from sandfleet_store.backends import Backends
from sandfleet_store.ledger.jobs.record import JobRecord
from sandfleet_store.ledger.jobs.sandboxes import ResetStart
from sandfleet_store.ledger.scheduling.view import LaneKey
from sandfleet_store.ledger.storage.snapshots import SnapshotRecord
from sandfleet_store.policy import Grant
from sandfleet_store.runtime.registries import check_registries

from ..scheduling.fleet_view import FleetView
from ..scheduling.wait_reasons import networkless
from .pipeline import Admitter
from .policy import refuse_violation


async def admit_network(
    backends: Backends, view: FleetView, record: JobRecord, actor: str, network: Network
) -> Grant:
    """Return the sandbox's grant with that network. `record` is whole."""
    spec, grant = SandboxSpec.model_validate_json(record.spec), record.grant
    tenant = await backends.ledger.tenants.known(record.tenant)
    rules, limit = tenant.rules.policy, policy.network_limit(spec, grant)
    check_registries(network.packages, backends.settings.registries)
    refuse_violation(tenant, policy.network_violation(rules, network))
    if cause := policy.limit_violation(network, limit):
        raise Forbidden(f"sandbox {record.id} cannot have this network: {cause}")
    if not grant.network.covers(network):  # giving access up waits for nobody
        await _check_workers(backends, view, record)
        wanted = spec.model_copy(update={"network": network})
        reason, _ = policy.holds(rules, wanted, record.lane.template, grant, None)
        approved = [each.network for each in record.approved_changes]
        approved += [spec.network] if record.verdict == "approved" else []
        if reason and not any(each.covers(network) for each in approved):
            change = HeldChange(number=0, what="network", network=network, reason=reason, actor=actor)
            raise await _hold(backends, record, change)
    return grant.model_copy(update={"network": network, "network_limit": limit})


async def admit_reset(
    backends: Backends, view: FleetView, record: JobRecord, actor: str, reset: Reset
) -> ResetStart:
    """`record` is whole. It keeps of its network only what the start allows too."""
    spec, snapshot = SandboxSpec.model_validate_json(record.spec), await _target(backends, record, reset)
    network = record.grant.network.within(
        snapshot.grant.network if snapshot and reset.snapshot else spec.network
    )
    if reset.disk_only and not snapshot:
        raise InvalidRequest(f"`disk_only` needs a snapshot, and sandbox {record.id} started from a template")
    disk_only = reset.disk_only or (spec.disk_only and not reset.snapshot)
    again = {"from_": snapshot and snapshot.id, "template": record.lane.template, "disk_only": disk_only}
    again |= {"idempotency_key": None}
    tenant = await backends.ledger.tenants.known(record.tenant)
    admitter = Admitter(backends, view, tenant, actor, network_was_set=True)
    checked = await admitter.check(spec.model_copy(update={**again, "network": network}))
    start = ResetStart(
        checked.source.snapshot, checked.spec.disk_only, checked.admission.grant, bool(reset.snapshot)
    )

    is_own = bool(snapshot and snapshot.source == record.id)
    if snapshot and is_own:  # it could have had any network then that it can have now
        limit = policy.network_limit(spec, snapshot.grant)
        start = start._replace(grant=start.grant.model_copy(update={"network_limit": limit}))
    if reason := checked.admission.held:
        approved = [each.snapshot for each in record.approved_changes if each.what == "reset"]
        was_approved = record.verdict == "approved" or bool(record.approved_changes)
        if not (start.snapshot in approved or (was_approved and (is_own or start.snapshot == record.origin))):
            asked = {"snapshot": start.snapshot, "network": network, "reason": reason, "actor": actor}
            raise await _hold(
                backends, record, HeldChange.model_validate({"number": 0, "what": "reset", **asked})
            )
    return start


async def _target(backends: Backends, record: JobRecord, reset: Reset) -> SnapshotRecord | None:
    if not (wanted := reset.snapshot or record.origin):
        return None
    if wanted.startswith("job_"):
        if not (left := (await backends.records.get(record.tenant, wanted)).snapshot):
            raise Conflict(f"job {wanted} has not ended with its VM frozen")
        wanted = left
    snapshot = await backends.ledger.snapshots.get(record.tenant, wanted)
    if _machine(snapshot.shape) != _machine(record.lane):
        raise InvalidRequest(
            f"{wanted} is of {_machine(snapshot.shape)}, and sandbox {record.id} of {_machine(record.lane)}; "
            "create another sandbox `from` it"
        )
    return snapshot


def _machine(lane: LaneKey) -> str:
    return f"{lane.template} with {lane.cpus} CPU, {lane.memory}M of memory and {lane.disk}M of disk"


async def _check_workers(backends: Backends, view: FleetView, record: JobRecord) -> None:
    """A guest that has no NIC gets none by moving, as its memory resumes only with the same devices."""
    hosts = (await view.read()).hosts
    if record.worker:
        hosts = [host for host in hosts if host.name == record.worker]
    elif record.source and (snapshot := await backends.ledger.snapshots.find(record.source)):
        hosts = [host for host in hosts if host.resumes(snapshot.compat)]
    if networkless(hosts):
        raise Conflict(
            f"no worker that can run sandbox {record.id} gives guests a network, which needs root and "
            "/dev/net/tun; `sandfleet doctor` on a worker's host names the cause"
        )


async def _hold(backends: Backends, record: JobRecord, change: HeldChange) -> Forbidden:
    await backends.ledger.sandboxes.hold_change(record.id, change)
    held = (await backends.records.get(record.tenant, record.id, "sandbox")).held_change or change
    if held.verdict == "rejected":
        return Forbidden(f"this change of sandbox {record.id} was rejected")
    return Forbidden(
        f"this change of sandbox {record.id} is held: {change.reason}; someone else must run "
        f"`sandfleet approve {record.id} --change {held.number}`, and then you can ask for it again"
    )

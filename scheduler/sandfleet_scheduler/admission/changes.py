"""Admits a change of a sandbox that exists, by the rules for creating it as it would then be."""

from sandfleet.errors import Conflict, Forbidden
from sandfleet.models.network import Network
from sandfleet.models.sandboxes import HeldChange, SandboxSpec
from sandfleet_store import policy
from sandfleet_store.backends import Backends
from sandfleet_store.ledger.jobs.record import JobRecord
from sandfleet_store.policy import Grant
from sandfleet_store.runtime.registries import check_registries

from ..scheduling.fleet_view import FleetView
from ..scheduling.wait_reasons import networkless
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

"""The third step of admission: check the tenant's rules and policy, and say what the audit trail keeps."""

import hashlib
import json
from typing import Any

from sandfleet.errors import Forbidden, InvalidRequest, NotFound
from sandfleet.models.spec.grading import GraderSpec
from sandfleet.models.spec.inputs import S3, Upload
from sandfleet.models.spec.job import JobSpec
from sandfleet.models.spec.machine import MachineSpec
from sandfleet.models.templates import BuildSpec
from sandfleet_store import policy
from sandfleet_store.backends import Backends
from sandfleet_store.input_paths import path_conflict
from sandfleet_store.ledger.accounts.tenants import Tenant
from sandfleet_store.ledger.jobs.approvals import Approvals
from sandfleet_store.ledger.jobs.submission import PolicyDecision
from sandfleet_store.ledger.scheduling.view import ResourceVector, Share
from sandfleet_store.ledger.storage.snapshots import Snapshots
from sandfleet_store.policy import Grant
from sandfleet_store.secrets import exposure
from sandfleet_store.secrets.vault import Vault

from ..scheduling.wait_reasons import over_quota
from .pin import PinnedSpec
from .resolve import ResolvedSpec

_FILES_NOTED = 100


def refuse_violation(tenant: Tenant, cause: str | None) -> None:
    if cause:
        raise Forbidden(f"by the policy of tenant {tenant.name}, {cause}")


async def check_policy(
    backends: Backends,
    tenant: Tenant,
    actor: str,
    resolved: ResolvedSpec,
    pinned: PinnedSpec,
    network_was_set: bool,
) -> PolicyDecision:
    spec, template, parent, rules = pinned.spec, pinned.template, resolved.grant, tenant.rules.policy
    _check_rules(tenant, spec, backends.settings.need("store_url"))
    saves = any(mount.mode == "exclusive" for mount in spec.volumes)
    if saves or not isinstance(spec, JobSpec) or spec.after != "destroy" or isinstance(spec, BuildSpec):
        await check_snapshot_quota(backends.ledger.snapshots, tenant)
    refuse_violation(tenant, policy.violation(rules, spec, template))
    if parent and (cause := policy.wider_network_violation(spec, parent)):
        raise Forbidden(cause)
    await _check_secrets(backends.vault, tenant.name, spec, template, network_was_set)
    # While the job that it starts from has yet to leave a snapshot, its worker makes this check.
    if resolved.source.snapshot and parent and parent.in_memory and not spec.disk_only:
        values = await backends.values(tenant.name, list(parent.in_memory))
        if cause := values.closed_by(parent, template):
            raise Forbidden(exposure.closed_memory_message(spec.from_, cause))
    held_by = await _held_by(backends.ledger.approvals, spec, parent)
    grant = _grant(spec, parent)
    if parent and not isinstance(spec, JobSpec):
        grant = grant.model_copy(update={"network_limit": parent.network})
    refuse_violation(tenant, policy.inherited_violation(rules, grant))
    held, export = policy.holds(rules, spec, template, grant, held_by)
    return PolicyDecision(actor, grant, held, export, {**_describe(spec), "template": template, "held": held})


async def check_grader_policy(
    backends: Backends, tenant: Tenant, pinned: PinnedSpec, job: PolicyDecision, origin: ResolvedSpec
) -> PolicyDecision:
    """`job` is the decision on the job that it grades, and `origin` says what that starts from."""
    spec, template, rules = pinned.spec, pinned.template, tenant.rules.policy
    assert isinstance(spec, GraderSpec)
    _check_rules(tenant, spec, backends.settings.need("store_url"))
    refuse_violation(tenant, policy.violation(rules, spec, template))
    await _check_secrets(backends.vault, tenant.name, spec, template, network_was_set=False)
    in_its_vm = spec.sees != "artifacts"
    copy = origin.spec.model_copy(update={"network": spec.network})
    if in_its_vm and origin.grant and (cause := policy.wider_network_violation(copy, origin.grant)):
        raise Forbidden(cause)
    grant = _grant(spec, job.grant if in_its_vm else None)
    held, _ = policy.holds(rules, spec, template, grant, "the job" if job.export else None)
    return PolicyDecision(
        job.actor, grant, held, noted={**_describe(spec), "template": template, "sees": spec.sees}
    )


def _grant(spec: MachineSpec, parent: Grant | None) -> Grant:
    secrets = sorted({*spec.secrets, *(parent.secrets if parent else ())})
    return Grant(secrets=secrets, **spec.model_dump(include={"network", "network_rate", "disk_rate"}))


def _check_rules(tenant: Tenant, spec: MachineSpec, store_url: str) -> None:
    rules, need = tenant.rules, ResourceVector(1, spec.cpus, spec.memory, spec.disk)
    if spec.priority > rules.max_priority:
        raise Forbidden(
            f"tenant {tenant.name} may use priorities up to {rules.max_priority}, not {spec.priority}"
        )
    if cause := over_quota(tenant.name, Share(max_cpus=rules.max_cpus, max_memory=rules.max_memory), need):
        raise Forbidden(f"the job could never start: {cause}")
    if cause := path_conflict(spec):
        raise InvalidRequest(cause)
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


async def check_snapshot_quota(snapshots: Snapshots, tenant: Tenant) -> None:
    """For work that will save a VM or a volume. A sandbox's freeze is never refused: that would lose work."""
    if cause := await snapshots.over_quota(tenant):
        raise Forbidden(
            f"{cause}; remove some with `sandfleet snapshot remove` or `volume remove`, or destroy sandboxes"
        )


async def _held_by(approvals: Approvals, spec: MachineSpec, parent: Grant | None) -> str | None:
    """The job whose held files it would start with."""
    if not (parent and parent.held_by):
        return None
    verdict = await approvals.export(parent.held_by)
    if cause := policy.export_refusal(spec, parent.held_by, verdict):
        raise Forbidden(cause)
    return parent.held_by if verdict == "held" else None


async def _check_secrets(
    vault: Vault, tenant: str, spec: MachineSpec, template: str, network_was_set: bool
) -> None:
    try:
        found = await vault.get(tenant, spec.secrets)
    except NotFound as error:
        raise InvalidRequest(str(error)) from None
    for secret in (stored.secret for stored in found):
        if cause := policy.secret_violation(secret, template):
            raise Forbidden(cause)
        if policy.hosts_unreachable(secret, spec.network) and not network_was_set:
            raise InvalidRequest(
                f"the secret {secret.name} is brokered, and is sent only to {', '.join(secret.hosts)}; "
                "add one of these to `network.allow`"
            )


def describe_command(argv: list[str]) -> dict[str, str]:
    """Arguments may hold anything, so only their hash is kept."""
    return {"program": argv[0][:256], "command_sha256": _sha256(json.dumps(argv))}


def _describe(spec: MachineSpec) -> dict[str, Any]:
    noted = spec.model_dump(include={"from_", "cpus", "memory", "disk", "secrets", "user"})
    if spec.volumes:
        noted["volumes"] = {mount.name: mount.mode for mount in spec.volumes}
    noted["network"] = spec.network.model_dump(exclude_defaults=True)
    if isinstance(spec, BuildSpec):
        recipe = _sha256(
            spec.recipe.compose.model_dump_json() if spec.recipe.compose else spec.recipe.dockerfile
        )
        return noted | {"bases": spec.bases, "uploads": spec.uploads, "recipe_sha256": recipe}
    files = [{"path": item.path, "source": item.source} for item in spec.inputs]
    files += [{"path": path, "sha256": _sha256(text)} for path, text in spec.files.items()]
    noted |= {"files": files[:_FILES_NOTED], "more_files": max(len(files) - _FILES_NOTED, 0) or None}
    if not isinstance(spec, JobSpec):
        return noted
    stdin = spec.stdin.source if isinstance(spec.stdin, Upload) else spec.stdin and "text"
    return noted | describe_command(spec.argv) | {"service": spec.service, "stdin": stdin}


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()

"""Hold a job or a sandbox against its tenant's policy, and say what the audit trail keeps of it."""

import hashlib
import json
from typing import Any

from sandfleet.errors import Forbidden, InvalidRequest, NotFound
from sandfleet.models.spec import JobSpec, MachineSpec, Upload
from sandfleet.models.templates import BuildSpec
from sandfleet_store import policy
from sandfleet_store.ledger.accounts.tenants import Tenant
from sandfleet_store.ledger.jobs.submission import PolicyDecision
from sandfleet_store.policy import Grant
from sandfleet_store.secrets import exposure

from ..api.services import Services

_FILES_NOTED = 100


def refuse_violation(tenant: Tenant, cause: str | None) -> None:
    if cause:
        raise Forbidden(f"by the policy of tenant {tenant.name}, {cause}")


async def judge(
    context: Services,
    tenant: Tenant,
    actor: str,
    spec: MachineSpec,
    template: str,
    parent: Grant | None,
    snapshot: str | None,
) -> PolicyDecision:
    """`snapshot` is None while the job that it starts from has yet to leave one. Its worker checks that."""
    rules = tenant.rules.policy
    refuse_violation(tenant, policy.violation(rules, spec, template))
    if parent and (cause := policy.wider_network_violation(spec, parent)):
        raise Forbidden(cause)
    await _check_secrets(context, tenant.name, spec, template)
    if snapshot and parent and parent.in_memory and not spec.disk_only:
        values = await context.fleet.values(tenant.name, list(parent.in_memory))
        if cause := values.closed_by(parent, template):
            raise Forbidden(exposure.closed_memory_message(spec.from_, cause))
    held_by = await _unreleased(context, spec, parent)
    secrets = sorted({*spec.secrets, *(parent.secrets if parent else ())})
    grant = Grant(secrets=secrets, **spec.model_dump(include={"network", "network_rate", "disk_rate"}))
    refuse_violation(tenant, policy.inherited_violation(rules, grant))
    held, export = policy.holds(rules, spec, template, grant, held_by)
    return PolicyDecision(actor, grant, held, export, {**describe(spec), "template": template, "held": held})


async def _unreleased(context: Services, spec: MachineSpec, parent: Grant | None) -> str | None:
    """The job whose held files it would start with."""
    if not (parent and parent.held_by):
        return None
    verdict = await context.ledger.approvals.export(parent.held_by)
    if cause := policy.export_refusal(spec, parent.held_by, verdict):
        raise Forbidden(cause)
    return parent.held_by if verdict == "held" else None


async def _check_secrets(context: Services, tenant: str, spec: MachineSpec, template: str) -> None:
    try:
        found = await context.fleet.vault.get(tenant, spec.secrets)
    except NotFound as error:
        raise InvalidRequest(str(error)) from None
    for secret in (stored.secret for stored in found):
        if cause := policy.secret_violation(secret, template):
            raise Forbidden(cause)
        if policy.hosts_unreachable(secret, spec.network):
            raise InvalidRequest(
                f"the secret {secret.name} is brokered, and is sent only to {', '.join(secret.hosts)}; "
                "add one of these to `network.allow`"
            )


def describe_command(argv: list[str]) -> dict[str, str]:
    """Arguments may hold anything, so only their hash is kept."""
    return {"program": argv[0][:256], "command_sha256": _sha256(json.dumps(argv))}


def describe(spec: MachineSpec) -> dict[str, Any]:
    noted = spec.model_dump(include={"from_", "cpus", "memory", "disk", "secrets"})
    noted["network"] = spec.network.model_dump(exclude_defaults=True)
    if isinstance(spec, BuildSpec):
        return noted | {
            "bases": spec.bases,
            "uploads": spec.uploads,
            "recipe_sha256": _sha256(spec.recipe.dockerfile),
        }
    if not isinstance(spec, JobSpec):
        return noted
    files = [{"path": item.path, "source": item.source} for item in spec.inputs]
    files += [{"path": path, "sha256": _sha256(text)} for path, text in spec.files.items()]
    stdin = spec.stdin.source if isinstance(spec.stdin, Upload) else spec.stdin and "text"
    more = max(len(files) - _FILES_NOTED, 0) or None
    return (
        noted
        | describe_command(spec.argv)
        | {"files": files[:_FILES_NOTED], "more_files": more, "stdin": stdin}
    )


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()

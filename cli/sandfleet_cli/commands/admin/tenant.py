"""The commands that manage tenants."""

from pathlib import Path
from typing import Annotated, Any

from sandfleet import Client
from sandfleet.models.fleet import TenantStatus
from sandfleet.models.spec.units import format_bytes, format_size

from ...console.output import Columns, Json, print_json, print_listing, print_table, report
from ...options.common import group, option

commands = group(
    "tenant", "Manage tenants: their shares, quotas and grants.", "sandfleet tenant set evals --weight 2"
)


def _size(mib: int | None) -> str:
    return "any" if mib is None else format_size(mib)


def _count(limit: int | None) -> str:
    return "any" if limit is None else str(limit)


_COLUMNS: Columns[TenantStatus] = {
    "NAME": lambda each: each.name,
    "WEIGHT": lambda each: each.weight,
    "QUEUED": lambda each: f"{each.queued}/{each.max_queued}",
    "CPUS": lambda each: f"{each.used.cpus}/{_count(each.max_cpus)}",
    "MEMORY": lambda each: f"{format_size(each.used.memory)}/{_size(each.max_memory)}",
    "STORED": lambda each: f"{format_bytes(each.stored_bytes)}/{_size(each.max_stored)}",
    "LEDGER": lambda each: f"{format_bytes(each.ledger_bytes)}/{_size(each.max_ledger)}",
    "MAX PRIORITY": lambda each: each.max_priority,
    "S3 PREFIXES": lambda each: " ".join(each.s3_prefixes) or None,
}


def _print_tenant(tenant: TenantStatus) -> None:
    print_table(
        ["RULE", "VALUE", "IN USE"],
        [
            ("weight", tenant.weight, None),
            ("max_cpus", _count(tenant.max_cpus), tenant.used.cpus),
            ("max_memory", _size(tenant.max_memory), format_size(tenant.used.memory)),
            ("max_queued", tenant.max_queued, tenant.queued),
            ("max_priority", tenant.max_priority, None),
            ("max_snapshots", tenant.max_snapshots, None),
            ("max_snapshot_size", _size(tenant.max_snapshot_size), format_bytes(tenant.snapshot_bytes)),
            ("max_stored", _size(tenant.max_stored), format_bytes(tenant.stored_bytes)),
            ("max_ledger", _size(tenant.max_ledger), format_bytes(tenant.ledger_bytes)),
            ("max_requests", _count(tenant.max_requests), None),
            ("max_waiting", _count(tenant.max_waiting), None),
            ("max_warm_shapes", _count(tenant.max_warm_shapes), None),
            ("private_packages", " ".join(tenant.private_packages) or "none", None),
            ("s3_prefixes", " ".join(tenant.s3_prefixes) or "none", None),
            ("policy", " ".join(tenant.policy) or "none", None),
        ],
    )


@commands.command(epilog="Example: sandfleet tenant show evals")
def show(name: str, json: Json = False) -> None:
    """Show all the rules of a tenant, and what it uses."""
    found = Client().tenant(name)
    return print_json(found) if json else _print_tenant(found)


@commands.command("list", epilog="Example: sandfleet tenant list")
def list_tenants(json: Json = False) -> None:
    """List the tenants, with their use of their quotas."""
    print_listing(Client().tenants(), json, _COLUMNS)


@commands.command("set", epilog="Example: sandfleet tenant set evals --max-cpus 64 --max-priority normal")
def set_tenant(
    name: str,
    weight: Annotated[str | None, option("N", "Its share inside a priority.")] = None,
    max_cpus: Annotated[str | None, option("N|none", "Of its running jobs.")] = None,
    max_memory: Annotated[str | None, option("SIZE|none", "Of its running jobs.")] = None,
    max_queued: Annotated[str | None, option("N", "Jobs that may wait.")] = None,
    max_priority: Annotated[str | None, option("LEVEL", "The highest it may use.")] = None,
    max_snapshots: Annotated[str | None, option("N", "Snapshots that it may keep.")] = None,
    max_snapshot_size: Annotated[str | None, option("SIZE|none", "Of all its snapshots, as stored.")] = None,
    max_stored: Annotated[
        str | None, option("SIZE|none", "Of all that it keeps in the object store.")
    ] = None,
    max_ledger: Annotated[str | None, option("SIZE|none", "Of all that it keeps in Redis.")] = None,
    max_requests: Annotated[str | None, option("N|none", "Requests a second, on each server.")] = None,
    max_waiting: Annotated[str | None, option("N|none", "Calls held open, on each server.")] = None,
    max_warm_shapes: Annotated[
        str | None, option("N|none", "Combinations of template and size kept warm, on each worker.")
    ] = None,
    private_packages: Annotated[
        list[str] | None,
        option(
            "pypi|npm|apt|none",
            "Registries that it may read with the host's login. Replaces the earlier list.",
        ),
    ] = None,
    s3_prefix: Annotated[
        list[str] | None, option("URL|none", "Where its inputs may come from. Replaces the earlier list.")
    ] = None,
    policy: Annotated[str | None, option("FILE|none", "Its limits and holds, in YAML or JSON.")] = None,
    json: Json = False,
) -> None:
    """Create a tenant, or change the given rules of one."""
    limits = {rule: value for rule, value in locals().items() if rule == "weight" or rule.startswith("max_")}
    rules: dict[str, Any] = {
        rule: None if value == "none" else value for rule, value in limits.items() if value is not None
    }
    if private_packages:
        rules["private_packages"] = [
            name for names in private_packages for name in names.split(",") if name != "none"
        ]
    if s3_prefix:
        rules["s3_prefixes"] = [prefix for prefix in s3_prefix if prefix != "none"]
    if policy:
        from ...options.job_file import load_mapping

        rules["policy"] = (
            {} if policy == "none" else load_mapping(Path(policy), "a policy, such as `cpus: 4`")
        )
    found = Client().set_tenant(name, **rules)
    return print_json(found) if json else print_listing([found], False, _COLUMNS)


@commands.command(epilog="Example: sandfleet tenant webhook-secret evals")
def webhook_secret(name: str, json: Json = False) -> None:
    """Print the secret that signs a tenant's webhooks."""
    secret = Client().webhook_secret(name)
    report({"secret": secret}, secret, json)

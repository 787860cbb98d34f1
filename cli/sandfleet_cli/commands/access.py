"""The commands of those who run a fleet: workers, tenants and tokens."""

import re
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from sandfleet import InvalidRequest, NotFound
from sandfleet._fleet import NAME, NewToken, TenantStatus, TokenRequest, TokenStatus, WorkerStatus
from sandfleet._units import format_size

from ..connect import call
from ..output import Json, notice, print_json, print_table
from .jobs import local_time

commands = typer.Typer()
tenant = typer.Typer(
    help="Manage tenants: their shares, quotas and grants.",
    epilog="Example: sandfleet tenant set evals --weight 2",
    no_args_is_help=True,
)
token = typer.Typer(
    help="Manage tokens.", epilog="Example: sandfleet token create --tenant evals", no_args_is_help=True
)
commands.add_typer(tenant, name="tenant")
commands.add_typer(token, name="token")


def _checked(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise InvalidRequest(f"{name!r:.70} is not a name: use up to 63 letters, digits, dots, - and _")
    return name


Name = Annotated[str, typer.Argument(callback=_checked)]
Tenant = Annotated[str | None, typer.Option("--tenant", metavar="NAME", help="Default: your own.")]
Expires = Annotated[str, typer.Option(metavar="TIME", help="How long it is valid.")]


def _workers() -> list[WorkerStatus]:
    return [WorkerStatus.model_validate(found) for found in call("GET", "/v1/workers")["workers"]]


@commands.command(epilog="Example: sandfleet workers --json")
def workers(json: Json = False) -> None:
    """List the workers, with what each offers and uses."""
    found = _workers()
    if json:
        return print_json(found)
    return print_table(
        ["NAME", "STATE", "JOBS", "CPUS", "MEMORY", "WARM", "VMM", "JAIL", "LAST FAULT"],
        [
            (
                worker.name,
                worker.state,
                f"{worker.used.slots}/{worker.capacity.slots}",
                f"{worker.used.cpus}/{worker.capacity.cpus}",
                f"{format_size(worker.used.memory)}/{format_size(worker.capacity.memory)}",
                sum(worker.warm.values()),
                f"{worker.vmm} {worker.vmm_version} {worker.accel}",
                ",".join(worker.jail) or "none",
                worker.last_fault and worker.last_fault[:80],
            )
            for worker in found
        ],
    )


@commands.command(epilog="Example: sandfleet drain host-1 --wait")
def drain(
    name: Name,
    wait: Annotated[bool, typer.Option("--wait", help="Return when its last job has ended.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="End a drain or a quarantine.")] = False,
    json: Json = False,
) -> None:
    """Give a worker no more jobs. Its sandboxes and preemptible jobs move, and its other jobs finish."""
    worker = WorkerStatus.model_validate(call("DELETE" if undo else "POST", f"/v1/workers/{name}/drain"))
    while wait and not undo and worker.used.slots:
        time.sleep(0.5)
        if (found := next((each for each in _workers() if each.name == name), None)) is None:
            raise NotFound(f"worker {name} has left the fleet")
        worker = found
    if json:
        return print_json(worker)
    return print(f"{name} is {worker.state}, with {worker.used.slots} running")


def _print_tenants(found: list[TenantStatus]) -> None:
    print_table(
        ["NAME", "WEIGHT", "QUEUED", "CPUS", "MEMORY", "MAX PRIORITY", "S3 PREFIXES"],
        [
            (
                each.name,
                each.weight,
                f"{each.queued}/{each.max_queued}",
                f"{each.used.cpus}/{'any' if each.max_cpus is None else each.max_cpus}",
                f"{format_size(each.used.memory)}/"
                + ("any" if each.max_memory is None else format_size(each.max_memory)),
                each.max_priority,
                " ".join(each.s3_prefixes) or None,
            )
            for each in found
        ],
    )


@tenant.command("list", epilog="Example: sandfleet tenant list")
def list_tenants(json: Json = False) -> None:
    """List the tenants, with their use of their quotas."""
    found = [TenantStatus.model_validate(each) for each in call("GET", "/v1/tenants")["tenants"]]
    return print_json(found) if json else _print_tenants(found)


@tenant.command("set", epilog="Example: sandfleet tenant set evals --max-cpus 64 --max-priority normal")
def set_tenant(
    name: Name,
    weight: Annotated[str | None, typer.Option(metavar="N", help="Its share inside a priority.")] = None,
    max_cpus: Annotated[str | None, typer.Option(metavar="N|none", help="Of its running jobs.")] = None,
    max_memory: Annotated[str | None, typer.Option(metavar="SIZE|none", help="Of its running jobs.")] = None,
    max_queued: Annotated[str | None, typer.Option(metavar="N", help="Jobs that may wait.")] = None,
    max_priority: Annotated[str | None, typer.Option(metavar="LEVEL", help="The highest it may use.")] = None,
    max_snapshots: Annotated[
        str | None, typer.Option(metavar="N", help="Snapshots that it may keep.")
    ] = None,
    max_snapshot_size: Annotated[
        str | None, typer.Option(metavar="SIZE|none", help="Of all its snapshots, as stored.")
    ] = None,
    s3_prefix: Annotated[
        list[str] | None,
        typer.Option(metavar="URL|none", help="Where its inputs may come from. Replaces the earlier list."),
    ] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="FILE|none", help="Its limits and holds, in YAML or JSON.")
    ] = None,
    json: Json = False,
) -> None:
    """Create a tenant, or change the given rules of one."""
    given = {"weight": weight, "max_cpus": max_cpus, "max_memory": max_memory}
    given |= {"max_queued": max_queued, "max_priority": max_priority}
    given |= {"max_snapshots": max_snapshots, "max_snapshot_size": max_snapshot_size}
    body: dict[str, Any] = {
        k: None if value == "none" else value for k, value in given.items() if value is not None
    }
    if s3_prefix:
        body["s3_prefixes"] = [prefix for prefix in s3_prefix if prefix != "none"]
    if policy:
        from ..job_file import load_mapping

        body["policy"] = {} if policy == "none" else load_mapping(Path(policy), "a policy, such as `cpus: 4`")
    found = TenantStatus.model_validate(call("PATCH", f"/v1/tenants/{name}", body=body))
    return print_json(found) if json else _print_tenants([found])


@tenant.command(epilog="Example: sandfleet tenant webhook-secret evals")
def webhook_secret(name: Name, json: Json = False) -> None:
    """Print the secret that signs a tenant's webhooks."""
    found = call("GET", f"/v1/tenants/{name}/webhook-secret")
    return print_json(found) if json else print(found["secret"])


def _print_new(new: NewToken, json: bool) -> None:
    if json:
        return print_json(new)
    notice(
        f"token {new.id} of tenant {new.tenant} expires {local_time(new.expires_at)}; it is shown only now"
    )
    return print(new.token)


@token.command(epilog="Example: export SANDFLEET_TOKEN=$(sandfleet token bootstrap)")
def bootstrap(expires: Expires = "90d", json: Json = False) -> None:
    """Make an operator's token straight in Redis: the first one, or one to replace a lost one.

    Needs the server's SANDFLEET_REDIS_URL.
    """
    import asyncio

    from sandfleet_store.ledger import Ledger
    from sandfleet_store.ledger.tenants import DEFAULT
    from sandfleet_store.settings import Settings

    request = TokenRequest.parse({"roles": ["admin"], "expires": expires, "note": "bootstrap"})

    async def create() -> NewToken:
        ledger = Ledger(Settings.load().need("redis_url"))
        try:
            await ledger.open()
            new = await ledger.tokens.create(DEFAULT, request)
            await ledger.audit.note(
                DEFAULT, "token.created", new.id, "operator", roles=new.roles, note=new.note
            )
            return new
        finally:
            await ledger.close()

    _print_new(asyncio.run(create()), json)


@token.command(epilog="Example: sandfleet token create --tenant evals --expires 30d --note nightly")
def create(
    tenant: Tenant = None,
    role: Annotated[
        list[str] | None, typer.Option(metavar="submit|approve|admin", help="Default: submit.")
    ] = None,
    expires: Expires = "90d",
    note: Annotated[str, typer.Option(help="What it is for.")] = "",
    json: Json = False,
) -> None:
    """Make a token, and print it."""
    body = {"tenant": tenant, "roles": role or ["submit"], "expires": expires, "note": note}
    # Not repeated after an outage: that could make a second token which nobody has seen.
    _print_new(NewToken.model_validate(call("POST", "/v1/tokens", body=body, deadline=0)), json)


@token.command("list", epilog="Example: sandfleet token list --tenant evals")
def list_tokens(tenant: Tenant = None, json: Json = False) -> None:
    """List a tenant's valid tokens."""
    listed = call("GET", "/v1/tokens", params={"tenant": tenant})["tokens"]
    found = [TokenStatus.model_validate(each) for each in listed]
    if json:
        return print_json(found)
    return print_table(
        ["ID", "TENANT", "ROLES", "EXPIRES", "NOTE"],
        [(t.id, t.tenant, ",".join(t.roles), local_time(t.expires_at), t.note) for t in found],
    )


@token.command(epilog="Example: sandfleet token revoke 3f9a1c0b7d2e")
def revoke(token_id: Annotated[str, typer.Argument(metavar="ID")], json: Json = False) -> None:
    """End a token at once."""
    if not re.fullmatch(r"[0-9a-f]{12}", token_id):
        raise InvalidRequest("give the token's id, as `sandfleet token list` shows it, and not the token")
    found = call("DELETE", f"/v1/tokens/{token_id}")
    return print_json(found) if json else print(f"revoked {token_id}")

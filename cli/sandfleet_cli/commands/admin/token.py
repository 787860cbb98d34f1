"""The commands that manage tokens."""

from typing import Annotated, Any

import typer

from sandfleet import Client, TokenStatus
from sandfleet.models.fleet import NewToken

from ...console.output import Columns, Json, local_time, notice, print_json, print_listing, report
from ...options.common import Tenant, group, option

commands = group("token", "Manage tokens.", "sandfleet token create --tenant evals")

Expires = Annotated[str, typer.Option(metavar="TIME", help="How long it is valid.")]


def print_new_token(new: NewToken, json: bool) -> None:
    if json:
        return print_json(new)
    notice(
        f"token {new.id} of tenant {new.tenant} expires {local_time(new.expires_at)}; it is shown only now"
    )
    return print(new.token)


@commands.command(epilog="Example: sandfleet token create --tenant evals --expires 30d --note nightly")
def create(
    tenant: Tenant = None,
    role: Annotated[
        list[str] | None, option("ROLE", "read, submit (default), templates, approve or admin.")
    ] = None,
    sandbox: Annotated[str | None, option("ID", "The one sandbox that it reaches.")] = None,
    expires: Expires = "90d",
    note: Annotated[str, typer.Option(help="What it is for.")] = "",
    json: Json = False,
) -> None:
    """Make a token, and print it."""
    roles: list[Any] = role or ["submit"]
    print_new_token(
        Client().create_token(tenant=tenant, roles=roles, expires=expires, note=note, sandbox=sandbox), json
    )


@commands.command("list", epilog="Example: sandfleet token list --tenant evals")
def list_tokens(tenant: Tenant = None, json: Json = False) -> None:
    """List a tenant's valid tokens."""
    columns: Columns[TokenStatus] = {
        "ID": lambda t: t.id,
        "TENANT": lambda t: t.tenant,
        "ROLES": lambda t: ",".join(t.roles) + (f" in {t.sandbox}" if t.sandbox else ""),
        "EXPIRES": lambda t: t.expires_at,
        "NOTE": lambda t: t.note,
    }
    print_listing(Client().tokens(tenant=tenant), json, columns)


@commands.command(epilog="Example: sandfleet token revoke 3f9a1c0b7d2e")
def revoke(token_id: Annotated[str, typer.Argument(metavar="ID")], json: Json = False) -> None:
    """End a token at once."""
    report(Client().revoke_token(token_id), f"revoked {token_id}", json)

"""The commands that manage tokens."""

import re
from typing import Annotated

import typer

from sandfleet import InvalidRequest
from sandfleet.models.fleet import NewToken, TokenRequest, TokenStatus

from ..connect import call
from ..console.output import Json, local_time, notice, print_json, print_table, report
from ..options.names import Tenant

commands = typer.Typer(
    name="token",
    help="Manage tokens.",
    epilog="Example: sandfleet token create --tenant evals",
    no_args_is_help=True,
)

Expires = Annotated[str, typer.Option(metavar="TIME", help="How long it is valid.")]


def _print_new(new: NewToken, json: bool) -> None:
    if json:
        return print_json(new)
    notice(
        f"token {new.id} of tenant {new.tenant} expires {local_time(new.expires_at)}; it is shown only now"
    )
    return print(new.token)


@commands.command(epilog="Example: export SANDFLEET_TOKEN=$(sandfleet token bootstrap)")
def bootstrap(expires: Expires = "90d", json: Json = False) -> None:
    """Make an operator's token straight in Redis: the first one, or one to replace a lost one.

    Needs the server's SANDFLEET_REDIS_URL.
    """
    import asyncio

    from sandfleet_store.ledger import Ledger
    from sandfleet_store.ledger.accounts.tenants import DEFAULT
    from sandfleet_store.runtime.settings import Settings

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


@commands.command(epilog="Example: sandfleet token create --tenant evals --expires 30d --note nightly")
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


@commands.command("list", epilog="Example: sandfleet token list --tenant evals")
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


@commands.command(epilog="Example: sandfleet token revoke 3f9a1c0b7d2e")
def revoke(token_id: Annotated[str, typer.Argument(metavar="ID")], json: Json = False) -> None:
    """End a token at once."""
    if not re.fullmatch(r"[0-9a-f]{12}", token_id):
        raise InvalidRequest("give the token's id, as `sandfleet token list` shows it, and not the token")
    report(call("DELETE", f"/v1/tokens/{token_id}"), f"revoked {token_id}", json)

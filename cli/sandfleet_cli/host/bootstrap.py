"""`token bootstrap`."""

import typer

from sandfleet.models.fleet import NewToken, TokenRequest

from ..commands.admin.token import Expires, print_new_token
from ..console.output import Json
from ..installation import require_whole_product

commands = typer.Typer()


@commands.command(epilog="Example: export SANDFLEET_TOKEN=$(sandfleet token bootstrap)")
def bootstrap(expires: Expires = "90d", json: Json = False) -> None:
    """Make an operator's token straight in Redis: the first one, or one to replace a lost one.

    Needs the server's SANDFLEET_REDIS_URL.
    """
    require_whole_product("`sandfleet token bootstrap`")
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

    print_new_token(asyncio.run(create()), json)

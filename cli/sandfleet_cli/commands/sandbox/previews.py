"""The preview URLs of sandboxes."""

from typing import Annotated

import typer

from sandfleet import InvalidRequest, Preview
from sandfleet.models.links import preview_id

from ...console.output import Columns, Json, print_listing, report
from ...options.common import option
from ...options.job import Service
from .life_cycle import Id, handle

commands = typer.Typer()


@commands.command(epilog="Example: sandfleet sandbox url $box 8000 --expires 10m")
def url(
    sandbox_id: Id,
    port: Annotated[int, typer.Argument(metavar="PORT", help="On the guest's loopback address.")],
    expires: Annotated[str, option("TIME", "At most 30d.")] = "1h",
    keep_host: Annotated[
        bool, typer.Option("--keep-host", help="Send the guest the URL's own Host, not localhost:PORT.")
    ] = False,
    service: Service = None,
    json: Json = False,
) -> None:
    """Print a new address at which anyone who has it reaches a port, over HTTP and WebSockets."""
    made = handle(sandbox_id).url(port, expires=expires, service=service, keep_host=keep_host)
    label = made.partition("://")[2].partition(".")[0]
    report({"id": preview_id(label), "url": made}, made, json)


@commands.command(epilog="Example: sandfleet sandbox urls $box")
def urls(sandbox_id: Id, json: Json = False) -> None:
    """List a sandbox's preview URLs by their ids. The URLs themselves are not kept."""
    columns: Columns[Preview] = {
        "ID": lambda p: p.id,
        "PORT": lambda p: p.port,
        "SERVICE": lambda p: p.service,
        "CREATED": lambda p: p.created_at,
        "EXPIRES": lambda p: p.expires_at,
    }
    print_listing(handle(sandbox_id).urls(), json, columns)


@commands.command("revoke-url", epilog="Example: sandfleet sandbox revoke-url $box $url")
def revoke_url(
    sandbox_id: Id,
    which: Annotated[str | None, typer.Argument(metavar="[URL]", help="A preview URL, or its id.")] = None,
    every: Annotated[bool, typer.Option("--all", help="All of the sandbox's.")] = False,
    json: Json = False,
) -> None:
    """End a preview URL and its open connections."""
    if every == (which is not None):
        raise InvalidRequest("give either a URL or --all, as in: sandfleet sandbox revoke-url $box --all")
    if which is None:
        handle(sandbox_id).revoke_urls()
    else:
        handle(sandbox_id).revoke_url(which)
    report({"revoked": which or "all"}, None, json)

"""Secrets, and the key that encrypts them."""

import getpass
import re
import sys
from typing import Annotated

import typer

from sandfleet.errors import HostError, InvalidRequest
from sandfleet.models import secrets
from sandfleet.models.local.textfile import decode
from sandfleet.models.units import parse_duration
from sandfleet.transport.connections import run_sync

from ..connect import connect
from ..console.output import Json, local_time, print_json, print_table, report
from ..options.names import Tenant

commands = typer.Typer()
secret = typer.Typer(
    help="Manage secrets.", epilog="Example: sandfleet secret set API_KEY < key.txt", no_args_is_help=True
)
key = typer.Typer(help="Manage the fleet key.", epilog="Example: sandfleet key rotate", no_args_is_help=True)
commands.add_typer(secret, name="secret")
commands.add_typer(key, name="key")

Name = Annotated[str, typer.Argument(metavar="NAME", help="Also the name of its variable.")]


def _read_value() -> str:
    if sys.stdin.isatty():
        return getpass.getpass("Value: ")
    data = sys.stdin.buffer.read(4 * secrets.LONGEST)
    return re.sub(r"\r?\n\Z", "", decode(data, "standard input"))


def _report_change(changed: secrets.Secret, line: str, json: bool) -> None:
    report(changed, line, json)
    if changed.closed and not json:
        print("This closes the memory of these, which holds the value. --disk-only still opens their files.")
        rows = [(each.source, each.snapshot or "running: from its next freeze") for each in changed.closed]
        print_table(["JOB OR SANDBOX", "SNAPSHOT"], rows)


@secret.command("set", epilog="Example: sandfleet secret set API_KEY --host api.example.test < key.txt")
def set_secret(
    name: Name,
    hosts: Annotated[
        list[str] | None,
        typer.Option("--host", metavar="NAME[:PORT]", help="Broker it: only these hosts ever get the value."),
    ] = None,
    templates: Annotated[
        list[str] | None, typer.Option("-t", "--template", metavar="NAME", help="Only for work on these.")
    ] = None,
    expires: Annotated[str | None, typer.Option(metavar="TIME", help="Default: never.")] = None,
    minter: Annotated[
        str | None, typer.Option(metavar="NAME", help="Have this command of the workers mint each value.")
    ] = None,
    tenant: Tenant = None,
    json: Json = False,
) -> None:
    """Store or replace a secret. Its value is standard input, less one final newline."""
    secrets.route(name)
    fields = {"hosts": hosts, "templates": templates, "expires": expires, "minter": minter}
    fields["value"] = None if minter else _read_value()
    _report_change(run_sync(secrets.put(connect().session, name, fields, tenant)), f"stored {name}", json)


@secret.command("list", epilog="Example: sandfleet secret list")
def list_secrets(tenant: Tenant = None, json: Json = False) -> None:
    """List secrets, without their values."""
    found = run_sync(secrets.listed(connect().session, tenant))
    if json:
        return print_json(found)
    return print_table(
        ["NAME", "BROKERED FOR", "TEMPLATES", "MINTER", "STORED", "EXPIRES"],
        [
            (
                each.name,
                " ".join(each.hosts) or None,
                each.templates and " ".join(each.templates),
                each.minter,
                local_time(each.created_at),
                local_time(each.expires_at),
            )
            for each in found
        ],
    )


@secret.command(epilog="Example: sandfleet secret remove API_KEY")
def remove(name: Name, tenant: Tenant = None, json: Json = False) -> None:
    """Remove a secret. Work that names it, or whose saved memory holds it, no longer starts."""
    _report_change(run_sync(secrets.remove(connect().session, name, tenant)), f"removed {name}", json)


@key.command(epilog="Example: SANDFLEET_OLD_FLEET_KEY=$old SANDFLEET_FLEET_KEY=$new sandfleet key rotate")
def rotate(
    overlap: Annotated[
        str, typer.Option(metavar="TIME", help="How long webhooks are signed with the old secrets too.")
    ] = "7d",
    json: Json = False,
) -> None:
    """Encrypt all that is stored with a new key, and let no fleet key but SANDFLEET_FLEET_KEY open the fleet.

    Needs a server's settings. First restart all servers and workers with both keys.
    docs/guides/operate.md has all the steps.
    """
    import asyncio

    from sandfleet_store.backends import open_backends
    from sandfleet_store.runtime.settings import Settings
    from sandfleet_store.secrets import rotation

    try:
        seconds = parse_duration(overlap)
    except ValueError as error:
        raise InvalidRequest(f"--overlap: {error}") from None

    def progress(so_far: rotation.RotationReport) -> None:
        if so_far.parts % 100 == 0:
            print(f"sandfleet: encrypted {so_far.parts} parts of snapshots so far", file=sys.stderr)

    async def run() -> rotation.RotationReport:
        async with open_backends(Settings.load()) as fleet:
            return await rotation.rotate(fleet, seconds, progress)

    done = asyncio.run(run())
    summary = (
        f"rotated, and encrypted {done.secrets} secrets and {done.parts} parts of snapshots anew\n"
        "every tenant has a new webhook secret, which `sandfleet tenant webhook-secret NAME` prints; "
        f"the old ones sign too until {local_time(done.overlap_ends)}"
    )
    report(vars(done) | {"overlap_ends": done.overlap_ends.isoformat()}, summary, json)
    if done.damaged:
        raise HostError(
            f"{len(done.damaged)} objects keep their old key. Run this again, in case a read went wrong. "
            "No snapshot can use those that stay listed, so delete them unless you mean to recover them:\n"
            + "\n".join(done.damaged[:20])
        )

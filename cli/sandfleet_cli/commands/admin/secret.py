"""The commands that manage secrets."""

import getpass
import re
import sys
from json import detect_encoding
from typing import Annotated

import typer

from sandfleet import Client, Secret
from sandfleet.models.local.textfile import not_text
from sandfleet.models.secrets import LONGEST, check_secret_name

from ...console.output import Columns, Json, print_listing, print_table, report
from ...options.common import Tenant, group, option

commands = group("secret", "Manage secrets.", "sandfleet secret set API_KEY < key.txt")

Name = Annotated[str, typer.Argument(metavar="NAME", help="Also the name of its variable.")]


def _read_value() -> str:
    if sys.stdin.isatty():
        return getpass.getpass("Value: ")
    data = sys.stdin.buffer.read(4 * LONGEST)
    try:
        return re.sub(r"\r?\n\Z", "", data.decode(detect_encoding(data)))
    except UnicodeDecodeError:
        raise not_text("standard input") from None


def _report_change(changed: Secret, line: str, json: bool) -> None:
    report(changed, line, json)
    if changed.closed and not json:
        print("This closes the memory of these, which holds the value. --disk-only still opens their files.")
        rows = [(each.source, each.snapshot or "running: from its next freeze") for each in changed.closed]
        print_table(["JOB OR SANDBOX", "SNAPSHOT"], rows)


@commands.command("set", epilog="Example: sandfleet secret set API_KEY --host api.example.test < key.txt")
def set_secret(
    name: Name,
    hosts: Annotated[
        list[str] | None, option("NAME[:PORT]", "Broker it: only these hosts ever get the value.", "--host")
    ] = None,
    requests: Annotated[
        list[str] | None,
        option(
            "'METHOD /PATH'", "With --host: only these requests may carry it; * is any text.", "--request"
        ),
    ] = None,
    templates: Annotated[
        list[str] | None, option("NAME", "Only for work on these.", "-t", "--template")
    ] = None,
    expires: Annotated[str | None, option("TIME", "Default: never.")] = None,
    minter: Annotated[str | None, option("NAME", "Have this command of the workers mint each value.")] = None,
    tenant: Tenant = None,
    json: Json = False,
) -> None:
    """Store or replace a secret. Its value is standard input, less one final newline."""
    check_secret_name(name)  # before the value is typed
    value = None if minter else _read_value()
    stored = Client().set_secret(
        name,
        value,
        hosts=hosts,
        requests=requests,
        templates=templates,
        expires=expires,
        minter=minter,
        tenant=tenant,
    )
    _report_change(stored, f"stored {name}", json)


@commands.command("list", epilog="Example: sandfleet secret list")
def list_secrets(tenant: Tenant = None, json: Json = False) -> None:
    """List secrets, without their values."""
    columns: Columns[Secret] = {
        "NAME": lambda each: each.name,
        "BROKERED FOR": lambda each: " ".join(each.hosts) or None,
        "REQUESTS": lambda each: each.requests and ", ".join(each.requests),
        "TEMPLATES": lambda each: each.templates and " ".join(each.templates),
        "MINTER": lambda each: each.minter,
        "STORED": lambda each: each.created_at,
        "EXPIRES": lambda each: each.expires_at,
    }
    print_listing(Client().secrets(tenant=tenant), json, columns)


@commands.command(epilog="Example: sandfleet secret remove API_KEY")
def remove(name: Name, tenant: Tenant = None, json: Json = False) -> None:
    """Remove a secret. Work that names it, or whose saved memory holds it, no longer starts."""
    _report_change(Client().remove_secret(name, tenant=tenant), f"removed {name}", json)

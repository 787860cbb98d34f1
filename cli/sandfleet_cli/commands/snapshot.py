"""The commands that act on snapshots."""

import math
from typing import Annotated

import typer

from sandfleet import Client, Snapshot
from sandfleet.models.spec.units import MIB, format_bytes, format_size

from ..console.output import Columns, Json, newest, print_listing, report
from ..options.common import Limit, group
from ..options.job import Labels, pairs

commands = group("snapshot", "Saved VMs, from which jobs and sandboxes start.", "sandfleet snapshot list")


@commands.command("list", epilog="Example: sandfleet snapshot list --json")
def list_snapshots(labels: Labels = None, limit: Limit = 50, json: Json = False) -> None:
    """List snapshots, newest first.

    Of its stored bytes, removing a snapshot would free EXCLUSIVE. Something else needs SHARED too.
    """
    columns: Columns[Snapshot] = {
        "ID": lambda each: each.id,
        "SOURCE": lambda each: each.source,
        "TEMPLATE": lambda each: each.template,
        "SIZE": lambda each: format_size(math.ceil(each.size / MIB)),
        "EXCLUSIVE": lambda each: (
            None if each.exclusive_bytes is None else format_bytes(each.exclusive_bytes)
        ),
        "SHARED": lambda each: None if each.shared_bytes is None else format_bytes(each.shared_bytes),
        "IN USE": lambda each: "yes" if each.in_use else "no",
        "CREATED": lambda each: each.created_at,
        "EXPIRES": lambda each: each.expires_at,
    }
    print_listing(newest(Client().snapshots, limit, labels=pairs("--label", labels or [])), json, columns)


@commands.command(epilog="Example: sandfleet snapshot remove $snapshot")
def remove(
    snapshot_id: Annotated[str, typer.Argument(metavar="ID", help="The snapshot's id.")], json: Json = False
) -> None:
    """Remove a snapshot. Jobs and sandboxes that need it already are not harmed."""
    report(Client().remove_snapshot(snapshot_id), None, json)

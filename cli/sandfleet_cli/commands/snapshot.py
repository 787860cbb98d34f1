"""The commands that act on snapshots."""

import math
from typing import Annotated

import typer

from sandfleet import Client
from sandfleet.models.units import MIB, format_size

from ..console.output import Json, local_time, newest, print_json, print_listing
from ..options.common import Limit, group

commands = group("snapshot", "Saved VMs, from which jobs and sandboxes start.", "sandfleet snapshot list")


@commands.command("list", epilog="Example: sandfleet snapshot list --json")
def list_snapshots(limit: Limit = 50, json: Json = False) -> None:
    """List snapshots, newest first."""
    found = newest(Client().snapshots, limit)
    print_listing(
        found,
        json,
        ["ID", "SOURCE", "TEMPLATE", "SIZE", "IN USE", "CREATED", "EXPIRES"],
        [
            (
                each.id,
                each.source,
                each.template,
                format_size(math.ceil(each.size / MIB)),
                "yes" if each.in_use else "no",
                local_time(each.created_at),
                local_time(each.expires_at),
            )
            for each in found
        ],
    )


@commands.command(epilog="Example: sandfleet snapshot remove $snapshot")
def remove(
    snapshot_id: Annotated[str, typer.Argument(metavar="ID", help="The snapshot's id.")], json: Json = False
) -> None:
    """Remove a snapshot. Jobs and sandboxes that need it already are not harmed."""
    removed = Client().remove_snapshot(snapshot_id)
    if json:
        print_json(removed)

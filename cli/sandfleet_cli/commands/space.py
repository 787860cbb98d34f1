"""The commands that free a tenant's space."""

from typing import Annotated

import typer

from sandfleet import Client

from ..console.output import Json, print_json, report

commands = typer.Typer()


@commands.command(epilog="Example: sandfleet remove $id")
def remove(
    job_ids: Annotated[list[str], typer.Argument(metavar="ID...", help="Of jobs that have ended.")],
    json: Json = False,
) -> None:
    """Delete jobs with their logs and artifacts."""
    fleet = Client()
    for job_id in job_ids:
        fleet.job(job_id).remove()
    if json:
        print_json({"removed": job_ids})


@commands.command(epilog="Example: sandfleet prune --older-than 7d")
def prune(
    older_than: Annotated[
        str, typer.Option(metavar="TIME", help="Since it ended or was last used; 0 for all.")
    ],
    json: Json = False,
) -> None:
    """Delete ended jobs, idle batches, unused uploads and cached build steps."""
    pruned = Client().prune(older_than=older_than)
    counts = (
        f"jobs: {pruned.jobs}, batches: {pruned.batches}, uploads: {pruned.uploads}, steps: {pruned.steps}"
    )
    report(pruned, f"removed {counts}", json)

"""Approvals and the audit trail."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from sandfleet import Client, InvalidRequest
from sandfleet.models.audit import verify
from sandfleet.models.local.textfile import read_lines

from ...console.output import Json, print_json, report
from ...options.common import Tenant, option

commands = typer.Typer()

Id = Annotated[str, typer.Argument(metavar="ID", help="A job's or a sandbox's id.")]
Note = Annotated[str, typer.Option(metavar="TEXT", help="For the audit trail.")]
Artifacts = Annotated[bool, typer.Option("--artifacts", help="Decide on these, where its run was held too.")]
Change = Annotated[int | None, option("N", "Decide on a sandbox's held change of this number.")]


@commands.command(epilog="Example: sandfleet spec $id; sandfleet spec $id --read upload:$sha256 | tar tv")
def spec(
    id: Id,
    read: Annotated[str | None, option("SOURCE", "Write the bytes of this upload of its instead.")] = None,
    json: Json = False,
) -> None:
    """Print all that a job or sandbox was submitted with, as JSON, to decide on it."""
    if read is None:
        return print_json(Client().spec(id))
    if json:
        raise InvalidRequest("--read writes the upload's own bytes, so it does not go with --json")
    if sys.stdout.isatty():  # its escape sequences could hide a part of it from the approver
        raise InvalidRequest("--read writes the submitter's bytes unchanged; send them to a file or a pager")
    sys.stdout.buffer.writelines(Client().read_upload(id, read))
    return None


@commands.command(epilog="Example: sandfleet approve $id --note 'ticket 4711'")
def approve(
    id: Id, note: Note = "", artifacts: Artifacts = False, change: Change = None, json: Json = False
) -> None:
    """Let a held job or sandbox start, or release the held artifacts of a job that has ended."""
    report(Client().approve(id, note=note, artifacts=artifacts, change=change), f"approved {id}", json)


@commands.command(epilog="Example: sandfleet reject $id --note 'not this dataset'")
def reject(
    id: Id, note: Note = "", artifacts: Artifacts = False, change: Change = None, json: Json = False
) -> None:
    """End a held job or sandbox, or keep the held artifacts of a job from everybody."""
    report(Client().reject(id, note=note, artifacts=artifacts, change=change), f"rejected {id}", json)


@commands.command(epilog="Example: sandfleet audit > trail.jsonl; sandfleet audit --verify")
def audit(
    subject: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="Only the events of this job, sandbox or secret.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--verify", help="Check the hash chain, and print its head.")
    ] = False,
    file: Annotated[
        Path | None, option("FILE", "Verify this export, with no server.", "-f", "--file")
    ] = None,
    tenant: Tenant = None,
    json: Json = False,
) -> None:
    """Print the audit trail as JSON Lines, oldest first."""
    if not (check or file):
        if json:
            return print_json(list(Client().audit(subject, tenant=tenant)))
        sys.stdout.buffer.writelines(line + b"\n" for line in Client().audit_lines(subject, tenant=tenant))
        return None
    if subject:
        raise InvalidRequest("only a whole trail can be verified; leave the id out")
    end = verify(read_lines(file)) if file else Client().verify_audit(tenant=tenant)
    text = f"events {end.first} to {end.seq} are intact, and end in {end.hash}" if end.seq else "no events"
    return report(end, text, json)

"""The commands that act on volumes."""

import os
import re
from typing import Annotated

import typer

from sandfleet import Client, InvalidRequest, Volume
from sandfleet.models.spec.units import format_bytes
from sandfleet.models.volumes import VOLUME_NAME

from ..connect import client_for_new_work
from ..console.interrupts import stop_on_signals
from ..console.output import Columns, Json, newest, notice, print_fields, print_listing, report
from ..options.common import Limit, group, option
from ..options.job import OutsideLinks

commands = group("volume", "Folders that outlive a VM, and caches.", "sandfleet volume list")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The volume's name, or a cache's key.")]


def _kind(volume: Volume) -> str:
    return "cache" if volume.cache else "durable"


@commands.command("list", epilog="Example: sandfleet volume list --json")
def list_volumes(limit: Limit = 50, json: Json = False) -> None:
    """List volumes and caches, newest first."""
    columns: Columns[Volume] = {
        "NAME": lambda each: each.name,
        "KIND": _kind,
        "SIZE": lambda each: format_bytes(each.size),
        "FILES": lambda each: each.files,
        "HOLDER": lambda each: each.holder,
        "SAVED": lambda each: each.saved_at,
        "USED": lambda each: each.used_at,
    }
    print_listing(newest(Client().volumes, limit), json, columns)


@commands.command(epilog="Example: sandfleet volume show data")
def show(name: Name, json: Json = False) -> None:
    """Show a volume: its size, its last save, and who holds it."""
    volume = Client().volume(name)
    fields = {
        "name": volume.name,
        "kind": _kind(volume),
        "version": volume.version,
        "size": format_bytes(volume.size),
        "files": volume.files,
        "stored": format_bytes(volume.stored_bytes),
        "holder": volume.holder,
        "waiting": volume.waiting or None,
        "created": volume.created_at,
        "saved": volume.saved_at,
        "saved by": volume.saved_by,
        "used": volume.used_at,
        "expires": volume.expires_at,
    }
    print_fields(volume, json, fields)


def _in_volume(text: str) -> tuple[str, str] | None:
    name, colon, path = text.partition(":")
    is_remote = colon and re.fullmatch(VOLUME_NAME, name) and not os.path.splitdrive(text)[0]
    return (name, path) if is_remote else None


@commands.command(epilog="Example: sandfleet volume cp reports data:reports")
def cp(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A local path, or NAME:PATH.")],
    target: Annotated[str, typer.Argument(metavar="TARGET", help="The other of the two.")],
    user: Annotated[str | None, option("USER", "The owner of what is copied in, such as 1000:1000.")] = None,
    template: Annotated[
        str, typer.Option("-t", "--template", metavar="NAME", help="For the sandbox that does the copy.")
    ] = "base",
    outside_links: OutsideLinks = False,
    json: Json = False,
) -> None:
    """Copy a file or a folder into or out of a volume. PATH starts at the volume's top.

    A folder's content goes into TARGET. A file goes inside TARGET if that is a folder. Copying in makes the
    volume if it is new, waits for its holder, and exits 125 unless the volume was saved.
    """
    out_of, into = _in_volume(source), _in_volume(target)
    stop_on_signals()
    if into and not out_of:
        client_for_new_work().upload_to_volume(
            into[0], source, into[1], user=user, template=template, on_waiting=notice
        )
    elif out_of and not into:
        if user:
            raise InvalidRequest("--user is for copying into a volume")
        written = client_for_new_work().download_from_volume(
            *out_of, target, outside_links=outside_links, template=template, on_waiting=notice
        )
        target = str(written)
    else:
        raise InvalidRequest(
            "exactly one of SOURCE and TARGET must be in a volume, written NAME:PATH; "
            "start a local path that has a colon with ./"
        )
    report({"source": source, "target": target}, None, json)


@commands.command(epilog="Example: sandfleet volume remove data")
def remove(name: Name, json: Json = False) -> None:
    """Delete a volume with its files. This is refused while a job or a sandbox holds it."""
    report(Client().remove_volume(name), None, json)

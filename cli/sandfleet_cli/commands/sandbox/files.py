"""Lists, reads, changes, searches and watches the files of a sandbox."""

import base64
import sys
from contextlib import suppress
from typing import Annotated

import typer

from sandfleet import FileEntry, InvalidRequest
from sandfleet.models.guest.files import readable

from ...console.interrupts import stop_on_signals
from ...console.output import Columns, Json, notice, plain, print_json, print_listing, report
from ...options.common import duration, option
from ...options.job import Service, User
from .life_cycle import Id, handle

commands = typer.Typer()

Place = Annotated[str, typer.Argument(metavar="PATH", help="A relative one starts at the sandbox's cwd.")]
Folder = Annotated[str, typer.Argument(metavar="[PATH]", help="A relative one starts at the sandbox's cwd.")]
Most = Annotated[int | None, typer.Option(min=1, help="The most to print. Default: all.")]


def _name(entry: FileEntry, depth: int) -> str:
    name = (entry.name if depth == 1 else entry.path) + "/" * (entry.kind == "folder")
    return readable(f"{name} -> {entry.target}" if entry.target else name)


@commands.command(epilog="Example: sandfleet sandbox ls $box src --depth 2")
def ls(
    sandbox_id: Id,
    path: Folder = ".",
    depth: Annotated[int, typer.Option(min=1, help="With 2 it also lists the folders in it.")] = 1,
    limit: Most = None,
    user: User = None,
    service: Service = None,
    json: Json = False,
) -> None:
    """List a folder of a sandbox, or show one file."""
    box = handle(sandbox_id)
    try:
        found = box.list(path, depth=depth, limit=limit, user=user, service=service)
    except InvalidRequest:
        found = [box.entry(path, user=user, service=service)]
        if "folder" in (found[0].kind, found[0].target_kind):
            raise
    columns: Columns[FileEntry] = {
        "MODE": lambda entry: f"{entry.mode:o}",
        "OWNER": lambda entry: entry.owner,
        "GROUP": lambda entry: entry.group,
        "SIZE": lambda entry: entry.size,
        "MODIFIED": lambda entry: entry.modified_at,
        "NAME": lambda entry: _name(entry, depth),
    }
    print_listing(found, json, columns)
    for entry in found:
        if entry.unreadable:
            notice(f"cannot read {readable(entry.path)}: {entry.unreadable}")


@commands.command(epilog="Example: sandfleet sandbox cat $box server.log --offset 4096 --length 1024")
def cat(
    sandbox_id: Id,
    path: Place,
    offset: Annotated[int, typer.Option(min=0, help="The first byte.")] = 0,
    length: Annotated[int | None, typer.Option(min=0, help="The most bytes. Default: all.")] = None,
    service: Service = None,
    json: Json = False,
) -> None:
    """Print a file of a sandbox, or a range of it. With --json its bytes are in base64."""
    data = handle(sandbox_id).read(path, offset=offset, length=length, service=service)
    if json:
        print_json({"offset": offset, "size": len(data), "data": base64.b64encode(data).decode()})
    else:
        sys.stdout.buffer.write(data)


@commands.command(epilog="Example: sandfleet sandbox mkdir $box out/charts")
def mkdir(
    sandbox_id: Id, path: Place, user: User = None, service: Service = None, json: Json = False
) -> None:
    """Make a folder in a sandbox, with any that are missing above it."""
    report(handle(sandbox_id).mkdir(path, user=user, service=service), None, json)


@commands.command(epilog="Example: sandfleet sandbox mv $box draft.md docs/final.md")
def mv(
    sandbox_id: Id,
    path: Place,
    target: Annotated[str, typer.Argument(metavar="TARGET", help="Its new path. A file there is replaced.")],
    user: User = None,
    service: Service = None,
    json: Json = False,
) -> None:
    """Move a file or folder within a sandbox."""
    report(handle(sandbox_id).move(path, target, user=user, service=service), None, json)


@commands.command(epilog="Example: sandfleet sandbox rm -r $box build")
def rm(
    sandbox_id: Id,
    path: Place,
    recursive: Annotated[bool, typer.Option("-r", "--recursive", help="Also all that is in it.")] = False,
    user: User = None,
    service: Service = None,
    json: Json = False,
) -> None:
    """Remove a file or folder of a sandbox."""
    handle(sandbox_id).remove(path, recursive=recursive, user=user, service=service)
    report({"removed": readable(path)}, None, json)


@commands.command(epilog="Example: sandfleet sandbox search $box TODO src --glob '*.py'")
def search(
    sandbox_id: Id,
    pattern: Annotated[str, typer.Argument(metavar="PATTERN", help="A regular expression, as in Python.")],
    path: Folder = ".",
    glob: Annotated[str | None, option("GLOB", "Only files with such a name or path.")] = None,
    literal: Annotated[bool, typer.Option("-F", "--literal", help="PATTERN is plain text.")] = False,
    ignore_case: Annotated[bool, typer.Option("-i", "--ignore-case", help="A is the same as a.")] = False,
    limit: Most = None,
    timeout: Annotated[str, option("TIME", "Until it gives up. Default: 5m.")] = "5m",
    user: User = None,
    service: Service = None,
    json: Json = False,
) -> int:
    """Print the lines that match in a sandbox's text files. Exits 1 if there is none."""
    found = handle(sandbox_id).search(
        pattern,
        path,
        glob=glob,
        literal=literal,
        ignore_case=ignore_case,
        limit=limit,
        timeout=duration("--timeout", timeout),
        user=user,
        service=service,
    )
    lines = (plain(f"{readable(each.path)}:{each.line}:{each.text.expandtabs()}") for each in found)
    report(found, "\n".join(lines) or None, json)
    for each in found.unreadable:
        notice(f"cannot read {readable(each)}")
    return 0 if found else 1


@commands.command(epilog="Example: sandfleet sandbox watch $box src")
def watch(
    sandbox_id: Id,
    path: Folder = ".",
    recursive: Annotated[bool, typer.Option(help="Also watch the folders beneath it.")] = True,
    timeout: Annotated[str | None, option("TIME", "Default: until Ctrl-C.")] = None,
    user: User = None,
    service: Service = None,
    json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each change.")] = False,
) -> None:
    """Print the changes in a folder of a sandbox as they happen."""
    seconds = None if timeout is None else duration("--timeout", timeout)
    stop_on_signals()
    with (
        suppress(KeyboardInterrupt),
        handle(sandbox_id).watch(
            path, recursive=recursive, timeout=seconds, user=user, service=service
        ) as events,
    ):
        notice(f"watching {readable(path)}")
        for event in events:
            line = event.model_dump_json() if json else plain(f"{event.kind} {readable(event.path)}")
            print(line, flush=True)

"""`backup`, `restore` and `verify`."""

import asyncio
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sandfleet import InvalidRequest
from sandfleet.models.spec.units import format_bytes

from ..console.output import Json, local_time, notice, print_json, print_table, report
from ..installation import require_whole_product
from ..options.common import duration, option

if TYPE_CHECKING:
    from sandfleet_store.verify.fleet import DamagedRecord

commands = typer.Typer()

_KEEP = "7d"
_LONGEST_KEEP = 3650 * 86400.0


@commands.command(epilog="Example: sandfleet backup /srv/backups/fleet-monday.zip --keep 14d")
def backup(
    dest: Annotated[Path | None, typer.Argument(help="The file to write.", show_default=False)] = None,
    keep: Annotated[str | None, option("TIME", f"How long its objects are kept. Default: {_KEEP}.")] = None,
    listing: Annotated[bool, typer.Option("--list", help="List the backups whose objects are kept.")] = False,
    release: Annotated[int | None, option("ID", "Stop keeping the objects of this backup.")] = None,
    json: Json = False,
) -> None:
    """Copy the fleet's ledger to a file, at one instant, and keep what it refers to in the object store.

    Needs a server's settings. Without those, it writes all of the embedded fleet to the file.
    """
    require_whole_product("`sandfleet backup`")
    if [dest is not None, listing, release is not None].count(True) != 1 or (keep and not dest):
        raise InvalidRequest("give one of DEST, --list and --release ID; --keep goes with DEST")
    if not 0 < (seconds := duration("--keep", keep or _KEEP)) <= _LONGEST_KEEP:
        raise InvalidRequest("--keep must be more than 0, and at most 3650d")
    from sandfleet_store.backup import create

    from ..embedded import archive
    from .stored import chosen_fleet, embedded_home, on_fleet

    home = embedded_home()
    if home and (keep or not dest):
        raise InvalidRequest(
            "the embedded fleet's backup has its objects in the file, so there are none to keep or release"
        )
    with chosen_fleet(home) as settings:
        if release is not None:
            on_fleet(settings, lambda fleet: create.release(fleet, release))
            report(_times(release, None), f"released backup {release}", json)
        elif dest is None:
            found = [_times(*each) for each in on_fleet(settings, lambda fleet: fleet.ledger.backups.kept())]
            rows = ([each["id"], *map(_local, (each["taken_at"], each["kept_until"]))] for each in found)
            print_json(found) if json else print_table(["ID", "TAKEN", "KEPT UNTIL"], rows)
        else:
            made = on_fleet(
                settings,
                lambda fleet: archive.write(fleet, dest) if home else create.back_up(fleet, dest, seconds),
            )
            facts = _times(made.id, made.kept_until) | {
                "file": str(dest),
                "size": made.size,
                "embedded": bool(home),
            }
            kept = "it has the fleet's key, so keep it secret"
            if not home:
                kept = f"the object store keeps what it refers to until {_local(facts['kept_until'])}"
            report(facts, f"wrote backup {made.id} to {dest} ({format_bytes(made.size)}); {kept}", json)


@commands.command(epilog="Example: sandfleet restore /srv/backups/fleet-monday.zip")
def restore(
    source: Annotated[Path, typer.Argument(help="A file that `sandfleet backup` wrote.", show_default=False)],
    empty_store: Annotated[
        bool, typer.Option("--empty-store", help="The object store is lost: restore the ledger alone.")
    ] = False,
    json: Json = False,
) -> None:
    """Bring up a backup in an empty Redis. Stop all servers and workers first.

    Needs a server's settings. Without those, it restores the embedded fleet into a new SANDFLEET_HOME.
    """
    require_whole_product("`sandfleet restore`")
    from sandfleet_store.backup.file import reading

    from ..embedded import archive
    from .stored import embedded_home, restore_ledger

    home = embedded_home()
    with reading(source) as found:
        if found.manifest.embedded and not home:
            raise InvalidRequest(
                f"{source} is an embedded fleet; unset SANDFLEET_REDIS_URL to restore it here"
            )
        if home and not found.manifest.embedded:
            raise InvalidRequest(
                f"{source} is the ledger of a deployed fleet, so this needs a server's settings"
            )
        if home and empty_store:
            raise InvalidRequest(f"{source} has its objects in it, so --empty-store does not apply")
        done = archive.restore(found, home) if home else asyncio.run(restore_ledger(found, empty_store))
    facts = _times(done.id, done.kept_until) | {"embedded": bool(home)}
    if not (home or done.kept_until):
        notice("this backup's objects are no longer kept, so some may be gone")
    then = "" if home else "start the servers and workers, and "
    undone = "Tokens that were revoked since then work again"
    report(
        facts,
        f"restored the fleet as of {_local(facts['taken_at'])}; {then}run `sandfleet verify`. {undone}",
        json,
    )


@commands.command(epilog="Example: sandfleet verify --quick")
def verify(
    quick: Annotated[
        bool, typer.Option("--quick", help="Check only that objects exist, and their sizes.")
    ] = False,
    json: Json = False,
) -> int:
    """Read all that the fleet has stored, and list each record whose bytes are missing or damaged.

    Exits 1 if there is any. Needs a server's settings, and without those it checks the embedded fleet.
    """
    require_whole_product("`sandfleet verify`")
    from sandfleet_store.backends import Backends
    from sandfleet_store.verify.fleet import Verifier

    from .stored import chosen_fleet, embedded_home, on_fleet

    async def run(fleet: Backends) -> Verifier:
        await (verifier := Verifier(fleet, quick=quick)).run()
        return verifier

    with chosen_fleet(embedded_home()) as settings:
        done = on_fleet(settings, run)
    problems, objects = done.problems, done.objects
    if done.doubts_store:
        notice("the object store has none of this fleet's objects, so nothing was marked; check `store_url`")
    if json:
        counts = {"records": done.records, "objects": objects.objects, "bytes_read": objects.bytes}
        print_json({"ok": not problems, "quick": quick, **counts, "problems": list(map(_document, problems))})
    else:
        if problems:
            print_table(["KIND", "TENANT", "NAME", "PROBLEM"], map(_row, problems))
        verdict = f"{len(problems):,} have missing or damaged bytes" if problems else "all are sound"
        print(f"checked {done.records:,} records and read {format_bytes(objects.bytes)}: {verdict}")
    return 1 if problems else 0


def _times(backup: int, kept_until: int | None) -> dict[str, Any]:
    from sandfleet_store.ledger.connection import datetime_of

    until = kept_until and datetime_of(kept_until).isoformat()
    return {"id": backup, "taken_at": datetime_of(backup).isoformat(), "kept_until": until}


def _local(moment: Any) -> str:
    return local_time(datetime.fromisoformat(moment))


def _document(problem: "DamagedRecord") -> dict[str, Any]:
    faults = [
        {"state": each.state, "object": each.object, "cause": each.cause or None} for each in problem.faults
    ]
    return vars(problem) | {"faults": faults}


def _row(problem: "DamagedRecord") -> list[str | None]:
    first, *others = problem.faults
    text = f"{first.state}: {first.object}" + (f" ({first.cause})" if first.cause else "")
    return [
        problem.kind,
        problem.tenant,
        problem.name,
        text + (f", and {len(others)} more" if others else ""),
    ]

"""The life cycle of sandboxes."""

from typing import Annotated, Any

import typer

from sandfleet import Client, HeldChange, InvalidRequest, MetricsSample, Sandbox, SandboxStatus
from sandfleet.models.spec.network import Network
from sandfleet.models.spec.units import format_size

from ...connect import client_for_new_work
from ...console.output import Columns, Json, local_time, newest, notice, print_fields, print_listing, report
from ...options.common import Limit, Search, group, option
from ...options.job import Allow, Labels, Packages, network, pairs, takes_a_machine

commands = group(
    "sandbox",
    "Long-lived VMs that freeze when idle, and fork.",
    "box=$(sandfleet sandbox create); sandfleet sandbox exec $box -- uname -a",
)

Id = Annotated[str, typer.Argument(metavar="ID", help="The sandbox's id.")]


def handle(sandbox_id: str) -> Sandbox:
    return Client().get_sandbox(sandbox_id, check=False)


def _reach(given: Network) -> str:
    registries = [f"packages from {', '.join(given.packages)}"] if given.packages else []
    return "; ".join(filter(None, [", ".join(given.allow), *registries])) or "none"


def _change(held: HeldChange) -> str:
    to = f"a reset to {held.snapshot or 'its template'} with " if held.what == "reset" else ""
    state = held.verdict or f"held, as {held.reason}"
    return f"{held.number}, by {held.actor}, for {to}the network {_reach(held.network)}: {state}"


@commands.command(epilog="Example: box=$(sandfleet sandbox create --memory 1G --lifetime 8h)")
@takes_a_machine
def create(
    fields: dict[str, Any],
    lifetime: Annotated[
        str | None, option("TIME", "A hard limit. Default: kept until 30 days after its last use.")
    ] = None,
    idle_timeout: Annotated[
        str | None, option("TIME", "Until it freezes when unused; 0 is never. Default: 60s.")
    ] = None,
    on_expiry: Annotated[
        str | None, option("WHAT", "At its lifetime's end: destroy (default), pause or pause-disk-only.")
    ] = None,
    json: Json = False,
) -> None:
    """Make a sandbox, wait until it runs, and print its id. --pids holds for each of its commands."""
    fields |= {"lifetime": lifetime, "idle_timeout": idle_timeout, "on_expiry": on_expiry}
    box = client_for_new_work().sandbox(on_waiting=notice, **fields)
    report(json and box.status(), box.id, json)


@commands.command("list", epilog="Example: sandfleet sandbox list --state frozen")
def list_sandboxes(
    state: Annotated[str | None, typer.Option(help="Only sandboxes in this state.")] = None,
    labels: Labels = None,
    search: Search = None,
    limit: Limit = 50,
    json: Json = False,
) -> None:
    """List sandboxes, newest first."""
    found = newest(
        Client().sandboxes, limit, state=state, labels=pairs("--label", labels or []), search=search
    )
    columns: Columns[SandboxStatus] = {
        "ID": lambda b: b.id,
        "STATE": lambda b: b.state,
        "TEMPLATE": lambda b: b.template,
        "WORKER": lambda b: b.worker,
        "CREATED": lambda b: b.created_at,
        "EXPIRES": lambda b: b.expires_at,
    }
    print_listing(found, json, columns)


@commands.command(epilog="Example: sandfleet sandbox show $box --json")
def show(sandbox_id: Id, json: Json = False) -> None:
    """Show a sandbox, without waking it."""
    box = handle(sandbox_id).status()
    fields = {
        "id": box.id,
        "state": box.state,
        "paused": box.paused and f"until `resume`, which goes on from its {box.paused}",
        "waiting": box.waiting,
        "reason": box.reason,
        "template": box.template,
        "size": f"{box.cpus} CPU, {format_size(box.memory)} memory, {format_size(box.disk)} disk",
        "network": _reach(box.network),
        "change": box.held_change and _change(box.held_change),
        "priority": box.priority,
        "labels": " ".join(f"{name}={value}" for name, value in box.labels.items()),
        "freezes": f"after {box.idle_timeout:g} s unused" if box.idle_timeout else "only when asked",
        "snapshot": box.snapshot,
        "rescued": box.rescued_at,
        "went back": box.rollback and box.rollback.at,
        "worker": box.worker,
        "vm": box.vmm and f"{box.vmm} with {box.accel}",
        "created": box.created_at,
        "expires": None if box.finished_at else box.expires_at,
        "kept": box.keep_unused and f"{box.keep_unused / 86400:g} days after each use",
        "finished": box.finished_at,
        "webhook": box.webhook,
    }
    print_fields(box, json, fields)


@commands.command(epilog="Example: sandfleet sandbox metrics $box")
def metrics(sandbox_id: Id, json: Json = False) -> None:
    """Show what a running sandbox uses. It is sampled every 5 s from the first time that you ask."""
    columns: Columns[MetricsSample] = {
        "TIME": lambda each: each.at,
        "CPU": lambda each: f"{each.cpu_percent:.0f}%",
        "MEMORY": lambda each: f"{each.memory_used >> 20} of {each.memory_total >> 20} MiB",
        "CACHED": lambda each: f"{each.memory_cached >> 20} MiB",
        "DISK": lambda each: f"{each.disk_used >> 20} of {each.disk_total >> 20} MiB",
    }
    print_listing(handle(sandbox_id).metrics(), json, columns)


@commands.command(epilog="Example: sandfleet sandbox freeze $box")
def freeze(sandbox_id: Id, json: Json = False) -> None:
    """Save a sandbox and end its VM. Its next use resumes it."""
    status = handle(sandbox_id).freeze()
    report(status, status.state, json)


@commands.command(epilog="Example: sandfleet sandbox pause $box")
def pause(
    sandbox_id: Id,
    disk_only: Annotated[bool, typer.Option("--disk-only", help="`resume` boots its files afresh.")] = False,
    json: Json = False,
) -> None:
    """Freeze a sandbox and stop its lifetime. Only `resume` wakes it."""
    status = handle(sandbox_id).pause(disk_only=disk_only)
    report(status, status.state, json)


@commands.command(epilog="Example: sandfleet sandbox resume $box --disk-only")
def resume(
    sandbox_id: Id,
    disk_only: Annotated[
        bool,
        typer.Option("--disk-only", help="Boot its files afresh, on any worker. Its processes are gone."),
    ] = False,
    lifetime: Annotated[
        str | None, option("TIME", "For a paused sandbox. Default: the one that it was made with.")
    ] = None,
    json: Json = False,
) -> None:
    """Resume a frozen or paused sandbox, or a lost one from its rescued disk or its last snapshot."""
    box = handle(sandbox_id)
    if (before := box.status()).state == "lost" and before.waiting:
        notice(f"waiting, as {before.waiting}")
    status = box.resume(disk_only=disk_only, lifetime=lifetime)
    if status.rollback and status.rollback != before.rollback:
        notice(f"sandbox {status.id} {status.rollback}")
    report(status, status.state, json)


@commands.command(epilog="Example: sandfleet sandbox extend $box 3d")
def extend(
    sandbox_id: Id,
    lifetime: Annotated[
        str | None, typer.Argument(metavar="[TIME]", help="From now. Default: for as long as it is in use.")
    ] = None,
    json: Json = False,
) -> None:
    """Set when a sandbox is destroyed, and print that time."""
    status = handle(sandbox_id).extend(lifetime)
    report(status, f"{local_time(status.expires_at)}", json)


@commands.command("set-network", epilog="Example: sandfleet sandbox set-network $box --packages pypi")
def set_network(
    sandbox_id: Id,
    allow: Allow = None,
    packages: Packages = None,
    none: Annotated[bool, typer.Option("--none", help="Take all access away.")] = False,
    json: Json = False,
) -> None:
    """Replace what a sandbox may reach, and cut the connections that are no longer allowed."""
    wanted = network({"allow": allow, "packages": packages})
    if none == bool(wanted):
        raise InvalidRequest("give either --none, or all that it may reach with --allow and --packages")
    status = handle(sandbox_id).set_network(wanted)
    report(status, _reach(status.network), json)


@commands.command(epilog="Example: sandfleet sandbox reset $box $snapshot")
def reset(
    sandbox_id: Id,
    snapshot: Annotated[
        str | None, typer.Argument(metavar="[SNAPSHOT]", help="Default: how the sandbox started.")
    ] = None,
    disk_only: Annotated[
        bool, typer.Option("--disk-only", help="Boot the snapshot's files afresh, without its processes.")
    ] = False,
    json: Json = False,
) -> None:
    """Discard a sandbox's files and processes, and run it again from a snapshot, under the same id."""
    status = client_for_new_work().get_sandbox(sandbox_id, check=False).reset(snapshot, disk_only=disk_only)
    report(status, status.state, json)


@commands.command(epilog="Example: sandfleet sandbox fork $box 3")
def fork(
    sandbox_id: Id,
    count: Annotated[int, typer.Argument(metavar="[COUNT]", help="How many children.")] = 1,
    json: Json = False,
) -> None:
    """Clone a sandbox with its processes, and print each child's id."""
    children = client_for_new_work().get_sandbox(sandbox_id, check=False).fork(count)
    report(json and [child.status() for child in children], "\n".join(child.id for child in children), json)


@commands.command(epilog="Example: snapshot=$(sandfleet sandbox snapshot $box --expires 30d)")
def snapshot(
    sandbox_id: Id,
    expires: Annotated[str | None, option("TIME", "Default: the server's keep_snapshots.")] = None,
    labels: Labels = None,
    json: Json = False,
) -> None:
    """Store a sandbox as it is now, and print the id to give to --from."""
    taken = handle(sandbox_id).snapshot(expires=expires, labels=pairs("--label", labels or []))
    report(taken, taken.id, json)


@commands.command(epilog="Example: sandfleet sandbox destroy $box")
def destroy(sandbox_id: Id, json: Json = False) -> None:
    """End a sandbox for good. Snapshots that were taken of it stay."""
    status = handle(sandbox_id).destroy()
    report(status, status.state, json)

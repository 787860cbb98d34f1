"""`workers` and `drain`."""

import time
from typing import Annotated

import typer

from sandfleet import NotFound
from sandfleet.models.fleet import WorkerStatus
from sandfleet.models.units import format_size

from ..connect import call
from ..console.output import Json, print_json, print_table, report
from ..options.names import Name

commands = typer.Typer()


def _workers() -> list[WorkerStatus]:
    return [WorkerStatus.model_validate(found) for found in call("GET", "/v1/workers")["workers"]]


@commands.command(epilog="Example: sandfleet workers --json")
def workers(json: Json = False) -> None:
    """List the workers, with what each offers and uses."""
    found = _workers()
    if json:
        return print_json(found)
    return print_table(
        ["NAME", "STATE", "JOBS", "CPUS", "MEMORY", "WARM", "VMM", "JAIL", "LAST FAULT"],
        [
            (
                worker.name,
                worker.state,
                f"{worker.used.slots}/{worker.capacity.slots}",
                f"{worker.used.cpus}/{worker.capacity.cpus}",
                f"{format_size(worker.used.memory)}/{format_size(worker.capacity.memory)}",
                sum(worker.warm.values()),
                f"{worker.vmm} {worker.vmm_version} {worker.accel}",
                ",".join(worker.jail) or "none",
                worker.last_fault and worker.last_fault[:80],
            )
            for worker in found
        ],
    )


@commands.command(epilog="Example: sandfleet drain host-1 --wait")
def drain(
    name: Name,
    wait: Annotated[bool, typer.Option("--wait", help="Return when its last job has ended.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="End a drain or a quarantine.")] = False,
    json: Json = False,
) -> None:
    """Give a worker no more jobs. Its sandboxes and preemptible jobs move, and its other jobs finish."""
    worker = WorkerStatus.model_validate(call("DELETE" if undo else "POST", f"/v1/workers/{name}/drain"))
    while wait and not undo and worker.used.slots:
        time.sleep(0.5)
        if (found := next((each for each in _workers() if each.name == name), None)) is None:
            raise NotFound(f"worker {name} has left the fleet")
        worker = found
    report(worker, f"{name} is {worker.state}, with {worker.used.slots} running", json)

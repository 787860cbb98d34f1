"""`workers` and `drain`."""

from typing import Annotated

import typer

from sandfleet import Client, WorkerStatus
from sandfleet.models.spec.units import format_size

from ...console.output import Columns, Json, print_listing, report

commands = typer.Typer()


@commands.command(epilog="Example: sandfleet workers --json")
def workers(json: Json = False) -> None:
    """List the workers, with what each offers and uses."""
    columns: Columns[WorkerStatus] = {
        "NAME": lambda worker: worker.name,
        "STATE": lambda worker: "stopping" if worker.stopping else worker.state,
        "JOBS": lambda worker: f"{worker.used.slots}/{worker.capacity.slots}",
        "CPUS": lambda worker: f"{worker.used.cpus}/{worker.capacity.cpus}",
        "MEMORY": lambda worker: f"{format_size(worker.used.memory)}/{format_size(worker.capacity.memory)}",
        "WARM": lambda worker: sum(worker.warm.values()),
        "VMM": lambda worker: f"{worker.vmm} {worker.vmm_version} {worker.accel}",
        "JAIL": lambda worker: ",".join(worker.jail) or "none",
        "LAST FAULT": lambda worker: worker.last_fault and worker.last_fault[:80],
    }
    print_listing(Client().workers(), json, columns)


@commands.command(epilog="Example: sandfleet drain host-1 --wait")
def drain(
    name: str,
    wait: Annotated[bool, typer.Option("--wait", help="Return when its last job has ended.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="End a drain or a quarantine.")] = False,
    json: Json = False,
) -> None:
    """Give a worker no more jobs. Its sandboxes and preemptible jobs move, and its other jobs finish."""
    worker = Client().undrain(name) if undo else Client().drain(name, wait=wait)
    report(worker, f"{name} is {worker.state}, with {worker.used.slots} running", json)

"""`up`, `down` and `status`."""

from typing import Annotated, Any

import typer

from sandfleet import Client, SandfleetError
from sandfleet.models.local import config

from ..console.output import FLEET_FAILED, Json, notice, print_fields
from ..embedded import layout
from ..installation import require_whole_product
from ..options.common import option

commands = typer.Typer()

Slots = Annotated[int | None, option("N", "The most VMs running work at once. Implies at least N CPUs.")]
Cpus = Annotated[int | None, option("N", "The CPUs to offer to jobs.")]
Memory = Annotated[str | None, option("SIZE", "The memory to offer to jobs.")]


@commands.command(epilog="Example: sandfleet up --slots 2 --memory 4G")
def up(
    slots: Slots = None,
    cpus: Cpus = None,
    memory: Memory = None,
    on_demand: Annotated[bool, typer.Option("--on-demand", hidden=True)] = False,
    json: Json = False,
) -> int:
    """Start the embedded fleet. Other commands start it too. The capacity given here holds until `down`."""
    from ..embedded.control import start_fleet

    flags = {"slots": slots, "cpus": cpus, "memory": memory}
    try:
        require_whole_product("the embedded fleet", otherwise="set SANDFLEET_URL to use a server")
        start_fleet({name: value for name, value in flags.items() if value is not None})
    except SandfleetError as error:
        if not on_demand:
            raise
        print(error)  # for the SDK, which raises it
        return FLEET_FAILED
    if not on_demand:
        if config.setting("url"):
            notice("SANDFLEET_URL is set, so other commands use that server and not this fleet")
        _print_status(_embedded_status(), json)
    return 0


@commands.command(epilog="Example: sandfleet down")
def down(json: Json = False) -> None:
    """Stop the embedded fleet. Sandboxes are frozen. Jobs are kept, and running ones start again with it."""
    require_whole_product("`sandfleet down`")
    from ..embedded.control import stop_fleet

    stop_fleet(config.home())
    _print_status(_embedded_status(), json)


@commands.command(epilog="Example: sandfleet status --json")
def status(json: Json = False) -> None:
    """Show whether the fleet is up, and its jobs. This never starts it."""
    url = config.setting("url")
    _print_status({"up": True, "url": url, **dict(Client().status())} if url else _embedded_status(), json)


def _embedded_status() -> dict[str, Any]:
    home = config.home()
    found = layout.ask(home, "/v1/status")
    return {"up": found is not None, "home": str(home), **(found or {})}


def _print_status(found: dict[str, Any], json: bool) -> None:
    names = {"tcg": "tcg (emulation, not a security boundary)"}
    accel = ", ".join(names.get(name, name) for name in found.get("accel", ()))
    rest = {name: value for name, value in found.items() if name != "up"}
    print_fields(found, json, {"fleet": "up" if found["up"] else "down", **rest, "accel": accel})

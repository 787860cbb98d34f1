"""`server` and `worker`."""

import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from ..installation import require_whole_product
from ..options.common import option
from .up_down import Cpus, Memory, Slots

if TYPE_CHECKING:
    from asyncio import Event

    from sandfleet_store.runtime.settings import Settings

commands = typer.Typer()


def _serve(
    role: Literal["server", "worker"], settings: "Settings", service: "Callable[[Event], Awaitable[None]]"
) -> None:
    """SIGTERM or Ctrl-C asks a worker to leave. A second one, or SIGQUIT, stops it now."""
    import asyncio
    import resource

    from sandfleet_store.runtime import log_setup, tracing

    log_setup.configure(settings.log_level, settings.log_format)
    # Every waiting client and every VM takes descriptors, and the usual soft limit is 1,024.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**20), most))

    async def main() -> None:
        leave = asyncio.Event()
        task = asyncio.ensure_future(service(leave))

        def signalled(number: int) -> None:
            if role == "worker" and not leave.is_set() and number != signal.SIGQUIT:
                leave.set()
            elif not task.cancelling():
                task.cancel()

        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
            asyncio.get_running_loop().add_signal_handler(number, signalled, number)
        with suppress(asyncio.CancelledError):
            await task

    with tracing.exporting(role):
        asyncio.run(main())


@commands.command(epilog="Example: sandfleet server --listen 0.0.0.0:8700")
def server(
    listen: Annotated[str | None, option("HOST:PORT", "Or unix:/PATH. Default: 127.0.0.1:8700.")] = None,
) -> None:
    """Run a server: the HTTP API and the scheduler. Any number may share one Redis.

    Needs SANDFLEET_REDIS_URL, SANDFLEET_STORE_URL and SANDFLEET_FLEET_KEY.
    """
    require_whole_product("`sandfleet server`")
    from sandfleet_scheduler.server import serve
    from sandfleet_store.runtime.settings import Settings

    settings = Settings.load(listen=listen)
    _serve("server", settings, lambda _: serve(settings))


@commands.command(epilog="Example: sandfleet worker --name host-1 --memory 48G")
def worker(
    name: Annotated[str | None, typer.Option(help="Unique in the fleet. Default: the host's name.")] = None,
    slots: Slots = None,
    cpus: Cpus = None,
    memory: Memory = None,
    disk: Annotated[str | None, option("SIZE", "The disk to offer to jobs.")] = None,
    listen: Annotated[
        str | None, option("HOST:PORT", "For sandbox traffic from servers, health and metrics.")
    ] = None,
    advertise: Annotated[
        str | None, option("HOST[:PORT]", "Where servers reach it, if not at --listen.")
    ] = None,
    accel: Annotated[str | None, option("kvm|tcg", "tcg is emulation, and not a security boundary.")] = None,
    vmm: Annotated[str | None, option("qemu|firecracker", "The virtual machine monitor.")] = None,
    without_jail: Annotated[
        bool, typer.Option("--without-jail", help="Start even if layers of the jail do not work here.")
    ] = False,
) -> None:
    """Run a worker, which runs jobs in this host's VMs.

    Needs the same three settings as a server. SIGTERM freezes sandboxes and preemptible jobs, and lets other
    jobs finish. A second SIGTERM, or SIGQUIT, hands jobs to other workers at once, and saves live sandboxes.
    """
    require_whole_product("`sandfleet worker`")
    from sandfleet_store.runtime.settings import Settings
    from sandfleet_workers.worker import work

    settings = Settings.load(
        name=name,
        slots=slots,
        cpus=cpus,
        memory=memory,
        disk=disk,
        worker_listen=listen,
        advertise=advertise,
        accel=accel,
        vmm=vmm,
        require_jail=False if without_jail else None,
    )
    _serve("worker", settings, lambda leave: work(settings, leave))

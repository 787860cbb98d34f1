"""The fleet and its workers."""

from typing import Annotated

from fastapi import APIRouter, Path

from sandfleet import __version__
from sandfleet.errors import NotFound
from sandfleet.models.fleet import NAME, FleetStatus, WorkerStatus
from sandfleet.models.results import ResponseModel
from sandfleet_store.ledger import Ledger

from ...scheduling.wait_reasons import online
from ..auth import Member, Operator
from ..services import Shared

router = APIRouter(tags=["workers"])

Name = Annotated[str, Path(pattern=NAME)]


class WorkerList(ResponseModel):
    workers: list[WorkerStatus]


@router.get("/status")
async def get_status(caller: Member, services: Shared) -> FleetStatus:
    """The caller's jobs, and whether the fleet can run any."""
    hosts = (await services.view.read()).hosts
    tenant = await services.ledger.tenants.known(caller.tenant)
    return FleetStatus(
        version=__version__,
        tenant=tenant.name,
        queued=tenant.queued,
        running=tenant.used.slots,
        workers=sum(host.state == "ready" for host in hosts),
        accel=sorted({host.accel for host in online(hosts)}),
    )


@router.get("/workers")
async def list_workers(caller: Operator, services: Shared) -> WorkerList:
    """Every known worker, including those that went offline recently."""
    return WorkerList(workers=[host.report() for host in (await services.ledger.backlog.view()).hosts])


@router.post("/workers/{name}/drain")
async def drain_worker(name: Name, caller: Operator, services: Shared) -> WorkerStatus:
    """Give the worker no more jobs. It finishes those that it has."""
    return await _set_draining(services.ledger, name, draining=True)


@router.delete("/workers/{name}/drain")
async def undrain_worker(name: Name, caller: Operator, services: Shared) -> WorkerStatus:
    """Give jobs again to a worker that is drained or quarantined."""
    return await _set_draining(services.ledger, name, draining=False)


async def _set_draining(ledger: Ledger, name: str, *, draining: bool) -> WorkerStatus:
    if not await ledger.workers.drain(name, draining=draining):
        raise NotFound(f"no worker named {name} is online; `sandfleet workers` lists them")
    return next(host.report() for host in (await ledger.backlog.view()).hosts if host.name == name)

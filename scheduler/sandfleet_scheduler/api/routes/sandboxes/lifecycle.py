"""The life cycle of sandboxes."""

from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request, Response

from sandfleet.models.sandboxes import (
    Extend,
    Fork,
    Pause,
    Reset,
    Resume,
    SandboxMetrics,
    SandboxPage,
    SandboxSpec,
    SandboxState,
    SandboxStatus,
    Snapshot,
    TakeSnapshot,
)
from sandfleet.models.spec.network import Network
from sandfleet_store.ledger.jobs.record import JobRecord
from sandfleet_store.ledger.jobs.sandboxes import ChangeRequest

from ....relay.changes import reset, set_network
from ....relay.forks import fork
from ...auth import Member, Submitter
from ...costs import Costs
from ...filters import WAITING, Labels, Search, WorkFilter, parse_labels
from ...headers import RequestId, creates
from ...middleware.calls import current
from ...paging import Cursor, Limit, page
from ...services import Admission, Sandbox, Shared

router = APIRouter(tags=["sandboxes"])


async def _change(
    caller: Submitter, services: Shared, sandfleet_request_id: RequestId = None
) -> ChangeRequest:
    return ChangeRequest(caller.name, sandfleet_request_id, services.settings.replicas)


Change = Annotated[ChangeRequest, Depends(_change)]


@router.post("/sandboxes", **creates(SandboxStatus, "The sandbox that has this `idempotency_key`"))
async def create_sandbox(
    spec: SandboxSpec,
    admission: Admission,
    services: Shared,
    response: Response,
    sandfleet_request_id: RequestId = None,
) -> SandboxStatus:
    """Queue a sandbox. `resume` waits until it runs."""
    record, new = await admission.submit(spec, sandfleet_request_id)
    response.status_code = 200 if spec.idempotency_key and not new else 201
    return await services.sandbox(record.tenant, record.id).status()


_WAITING = "`waiting` is all that the tenant's `queued` counts"
_STORED_AS: dict[str | None, tuple[str, ...]] = {
    "waiting": WAITING,
    "queued": ("queued", "running", "suspended", "freezing"),
    "running": ("running", "suspended", "freezing"),
    "frozen": ("frozen",),
    "lost": ("lost",),
    "destroyed": ("cancelled",),
}


@router.get("/sandboxes")
async def list_sandboxes(
    caller: Member,
    services: Shared,
    state: Annotated[Literal[SandboxState, "waiting"] | None, Query(description=_WAITING)] = None,
    label: Labels = [],  # noqa: B006
    search: Search = "",
    limit: Limit = 100,
    cursor: Cursor = None,
) -> SandboxPage:
    """Newest first, with those destroyed recently. `held` also finds those with a held change.

    Read on while `next` is set.
    """
    wanted = WorkFilter(parse_labels(label), search, _STORED_AS.get(state))

    async def read(ids: list[str]) -> dict[str, SandboxStatus]:
        found = filter(
            wanted.matches, filter(None, (await services.ledger.jobs.read(caller.tenant, ids)).values())
        )
        return {each.id: each.sandbox_status() for each in found if _is_in(state, each)}

    found, cursor = await page(
        services.ledger.indexes, caller.tenant, "sandboxes", read, limit, cursor, wanted.sieve
    )
    return SandboxPage(sandboxes=found, next=cursor)


def _is_in(state: str | None, record: JobRecord) -> bool:
    change = record.held_change if state == "held" else None
    return state in (None, "waiting", record.sandbox_state) or bool(change and not change.verdict)


@router.get("/sandboxes/{sandbox_id}")
async def get_sandbox(sandbox_id: str, caller: Member, services: Shared) -> SandboxStatus:
    """This does not wake it."""
    return await services.sandbox(caller.tenant, sandbox_id).status()


@router.get("/sandboxes/{sandbox_id}/metrics")
async def get_sandbox_metrics(sandbox_id: str, caller: Member, services: Shared) -> SandboxMetrics:
    """Its use of CPU, memory and disk, every 5 s from the first request on. This does not wake it."""
    return await services.sandbox(caller.tenant, sandbox_id).metrics()


@router.delete("/sandboxes/{sandbox_id}")
async def destroy_sandbox(sandbox: Sandbox, caller: Submitter) -> SandboxStatus:
    """End it for good. Its record stays, in the state `destroyed`, and so do its snapshots."""
    return (await sandbox.destroy(caller.name)).sandbox_status()


@router.post("/sandboxes/{sandbox_id}/extend")
async def extend_sandbox(sandbox: Sandbox, request: Extend) -> SandboxStatus:
    """Set the end of its life, counted from now. With null it is kept for as long as it is in use."""
    await sandbox.extend(request.lifetime)
    return await sandbox.status()


@router.post("/sandboxes/{sandbox_id}/network")
async def set_sandbox_network(sandbox: Sandbox, network: Network, change: Change) -> SandboxStatus:
    """Replace what it may reach; `{}` is nothing. Answers when connections that are not allowed are cut."""
    await set_network(sandbox, network, change)
    return await sandbox.status()


@router.post("/sandboxes/{sandbox_id}/reset")
async def reset_sandbox(sandbox: Sandbox, change: Change, request: Reset | None = None) -> SandboxStatus:
    """Discard its files and processes, and start it again from a snapshot. Answers when it runs."""
    await reset(sandbox, request or Reset(), change)
    return await sandbox.status()


@router.post("/sandboxes/{sandbox_id}/resume")
async def resume_sandbox(sandbox: Sandbox, caller: Submitter, request: Resume | None = None) -> SandboxStatus:
    """Wait until it runs. A lost one starts from its rescued disk, or failing that from its last snapshot."""
    request = request or Resume()
    if not caller.sandbox and (await sandbox.record()).paused:  # a token for one sandbox cannot extend it
        await sandbox.unpause(caller.name, request.lifetime)
    await sandbox.resume(disk_only=request.disk_only)
    return await sandbox.status()


@router.post("/sandboxes/{sandbox_id}/pause")
async def pause_sandbox(sandbox: Sandbox, caller: Submitter, request: Pause | None = None) -> SandboxStatus:
    """Freeze it and stop its lifetime. Only `resume` wakes it. Answers when the snapshot is stored."""
    record = await sandbox.pause(caller.name, disk_only=bool(request and request.disk_only))
    return record.sandbox_status()


@router.post("/sandboxes/{sandbox_id}/freeze")
async def freeze_sandbox(sandbox: Sandbox) -> SandboxStatus:
    """Save it and end its VM. Answers when the snapshot is in the object store."""
    return (await sandbox.freeze()).sandbox_status()


@router.post("/sandboxes/{sandbox_id}/snapshot", status_code=201)
async def snapshot_sandbox(
    sandbox: Sandbox,
    costs: Costs,
    request: TakeSnapshot | None = None,
    sandfleet_request_id: RequestId = None,
) -> Snapshot:
    """Store it as it is now, for jobs and sandboxes to start `from`. It runs on, or stays frozen."""
    request, snapshots = request or TakeSnapshot(), sandbox.backends.ledger.snapshots
    keep = request.expires or sandbox.backends.settings.keep_snapshots
    taken = await sandbox.snapshot(keep, sandfleet_request_id, request.labels)
    if request.labels:
        await snapshots.label(taken, request.labels)
    return (await snapshots.get(sandbox.tenant, taken)).report(await costs.of(taken))


@router.post("/sandboxes/{sandbox_id}/fork", status_code=201)
async def fork_sandbox(
    sandbox: Sandbox,
    caller: Submitter,
    http: Request,
    request: Fork | None = None,
    sandfleet_request_id: RequestId = None,
) -> SandboxPage:
    """Clone it with its processes. Children that find no room are born frozen. If one fails, none is left."""
    count, call = request.count if request else 1, current.get()

    def is_abandoned() -> bool:  # a front repeats nothing for a client that has hung up
        return "from_front" in http.scope and call.gone

    children = await fork(sandbox, caller.name, count, sandfleet_request_id, is_abandoned)
    return SandboxPage(sandboxes=children)

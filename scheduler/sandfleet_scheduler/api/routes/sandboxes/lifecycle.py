"""The life cycle of sandboxes."""

import math
import secrets
import time
from contextlib import aclosing, suppress
from typing import Annotated

from fastapi import APIRouter, Query

from sandfleet.errors import NotFound, Pending, SandfleetError, Unavailable
from sandfleet.models.sandboxes import (
    Extend,
    Fork,
    Resume,
    SandboxPage,
    SandboxSpec,
    SandboxState,
    SandboxStatus,
    Snapshot,
    TakeSnapshot,
)
from sandfleet_store.ledger.jobs.record import JobRecord
from sandfleet_store.ledger.jobs.sandboxes import state_of
from sandfleet_store.ledger.scheduling.view import Share

from ....admission.policy import refuse_violation
from ....admission.resolve import check_room_for_snapshot
from ....relay import control
from ....relay.worker_client import SandboxNotOnWorker
from ...auth import Caller, Member, Submitter
from ...paging import Cursor, Labels, Limit, labelled, page
from ...services import Services, Shared
from ..jobs.submit import RequestId, admit

router = APIRouter(tags=["sandboxes"])

# A fork's snapshot must last until its children hold it.
_FORK_SNAPSHOT = 300.0
_PLACED_WITHIN = 5.0


async def _status(context: Services, tenant: str, sandbox_id: str) -> SandboxStatus:
    record = await context.records.get(tenant, sandbox_id, "sandbox")
    return record.sandbox_status(await context.why_waiting(record))


@router.post("/sandboxes", status_code=201)
async def create_sandbox(
    spec: SandboxSpec, caller: Submitter, context: Shared, sandfleet_request_id: RequestId = None
) -> SandboxStatus:
    """Queue a sandbox. `resume` waits until it runs."""
    accepted = await admit(context, caller, spec, sandfleet_request_id)
    return await _status(context, caller.tenant, accepted if isinstance(accepted, str) else accepted.id)


@router.get("/sandboxes")
async def list_sandboxes(
    caller: Member,
    context: Shared,
    state: Annotated[SandboxState | None, Query()] = None,
    label: Labels = [],  # noqa: B006
    limit: Limit = 100,
    cursor: Cursor = None,
) -> SandboxPage:
    """Newest first, with those destroyed recently. Read on while `next` is set."""
    matches = labelled(label)

    async def read(ids: list[str]) -> dict[str, SandboxStatus]:
        found = await context.ledger.jobs.read(caller.tenant, ids)
        wanted = (
            each for each in found.values() if each and state in (None, state_of(each)) and matches(each)
        )
        return {record.id: record.sandbox_status() for record in wanted}

    found, cursor = await page(context, caller.tenant, "sandboxes", read, limit, cursor)
    return SandboxPage(sandboxes=found, next=cursor)


@router.get("/sandboxes/{sandbox_id}")
async def get_sandbox(sandbox_id: str, caller: Member, context: Shared) -> SandboxStatus:
    """This does not wake it."""
    return await _status(context, caller.tenant, sandbox_id)


@router.delete("/sandboxes/{sandbox_id}")
async def destroy_sandbox(sandbox_id: str, caller: Submitter, context: Shared) -> SandboxStatus:
    """End it for good. Its record stays, in the state `destroyed`, and so do its snapshots."""
    async with aclosing(control.changes(context, caller.tenant, sandbox_id)) as records:
        while not (record := await anext(records)).done:
            await context.ledger.jobs.cancel(
                caller.tenant, sandbox_id, "destroyed on request", actor=caller.name
            )
    return record.sandbox_status()


@router.post("/sandboxes/{sandbox_id}/extend")
async def extend_sandbox(
    sandbox_id: str, request: Extend, caller: Submitter, context: Shared
) -> SandboxStatus:
    """Set the end of its life, counted from now. With null it is kept for as long as it is in use."""
    record = await context.records.get(caller.tenant, sandbox_id, "sandbox")
    if record.state != "lost":
        control.check_usable(record)
    tenant = await context.tenant(caller.tenant)
    most, age = tenant.rules.policy.lifetime, time.time() - record.created / 1000
    left = math.inf if most is None else most - age
    if (request.lifetime or 0) > left:
        refuse_violation(
            tenant, f"a sandbox may live at most {most:g} s in all, and this one is {age:.0f} s old"
        )
    keep_unused = None if request.lifetime else context.settings.keep_sandboxes
    lifetime = request.lifetime or min(context.settings.keep_sandboxes, left)
    await context.ledger.sandboxes.extend(sandbox_id, lifetime, keep_unused=keep_unused)
    return await _status(context, caller.tenant, sandbox_id)


@router.post("/sandboxes/{sandbox_id}/resume")
async def resume_sandbox(
    sandbox_id: str, caller: Submitter, context: Shared, request: Resume | None = None
) -> SandboxStatus:
    """Wait until it runs. A lost one starts from its rescued disk, or failing that from its last snapshot."""
    await control.resume(context, caller.tenant, sandbox_id, disk_only=bool(request and request.disk_only))
    return await _status(context, caller.tenant, sandbox_id)


@router.post("/sandboxes/{sandbox_id}/freeze")
async def freeze_sandbox(sandbox_id: str, caller: Submitter, context: Shared) -> SandboxStatus:
    """Save it and end its VM. Answers when the snapshot is in the object store."""
    async with aclosing(control.changes(context, caller.tenant, sandbox_id)) as records:
        record = first = await anext(records)
        # Another client's call may wake it before we look, so count its freezes too.
        while record.state != "frozen" and record.freezes == first.freezes:
            control.check_usable(record)
            if place := record.location:
                with suppress(SandboxNotOnWorker):
                    await context.relay.control(place, "freeze", {})
            record = await anext(records)
    return record.sandbox_status()


async def _snapshot(context: Services, tenant: str, sandbox_id: str, keep: float, request_id: str) -> str:
    async with aclosing(control.changes(context, tenant, sandbox_id)) as records:
        while True:
            record = await anext(records)
            control.check_usable(record)
            if (
                record.state == "frozen"
                and record.source
                and await context.ledger.snapshots.keep(record.source, keep)
            ):
                await context.ledger.sandboxes.mark_used(sandbox_id)
                return record.source
            if place := record.location:
                await check_room_for_snapshot(context, await context.tenant(tenant))
                with suppress(SandboxNotOnWorker):
                    taken = await context.relay.control(
                        place, "snapshot", {"keep": keep, "request": request_id}
                    )
                    return str(taken["snapshot"])


@router.post("/sandboxes/{sandbox_id}/snapshot", status_code=201)
async def snapshot_sandbox(
    sandbox_id: str,
    caller: Submitter,
    context: Shared,
    request: TakeSnapshot | None = None,
    sandfleet_request_id: RequestId = None,
) -> Snapshot:
    """Store it as it is now, for jobs and sandboxes to start `from`. It runs on, or stays frozen."""
    keep = (request and request.expires) or context.settings.keep_snapshots
    taken = await _snapshot(
        context, caller.tenant, sandbox_id, keep, sandfleet_request_id or secrets.token_hex()
    )
    return (await context.ledger.snapshots.get(caller.tenant, taken)).report()


@router.post("/sandboxes/{sandbox_id}/fork", status_code=201)
async def fork_sandbox(
    sandbox_id: str,
    caller: Submitter,
    context: Shared,
    request: Fork | None = None,
    sandfleet_request_id: RequestId = None,
) -> SandboxPage:
    """Clone it with its processes. Children that find no room are born frozen. If one fails, none is left."""
    tenant, request_id = caller.tenant, sandfleet_request_id or secrets.token_hex()
    children: list[str] = []
    try:
        await _make_children(
            context, caller, sandbox_id, request.count if request else 1, request_id, children
        )
        for child in children:
            await _await_child(context, tenant, child)
    except SandfleetError as error:
        if not (isinstance(error, Pending | Unavailable) and sandfleet_request_id):  # else it is repeated
            for child in children:
                await context.ledger.jobs.cancel(tenant, child, f"its fork failed: {error}")
        raise
    return SandboxPage(sandboxes=[await _status(context, tenant, child) for child in children])


async def _make_children(
    context: Services, caller: Caller, sandbox_id: str, count: int, request_id: str, children: list[str]
) -> None:
    """A repeat of the request finds the children that it has made, and makes the rest from their snapshot."""
    tenant = caller.tenant
    await context.records.get(tenant, sandbox_id, "sandbox")
    while len(children) < count and (
        made := await context.ledger.jobs.made_by(tenant, f"{request_id}/{len(children)}")
    ):
        children.append(made)
    if children:
        snapshot = (await context.records.get(tenant, children[0], "sandbox")).origin
    else:
        snapshot = await _snapshot(context, tenant, sandbox_id, _FORK_SNAPSHOT, request_id)
    parent: JobRecord | None = (await context.ledger.jobs.read(tenant, [sandbox_id], without=())).get(
        sandbox_id
    )
    if parent is None:
        raise NotFound(f"sandbox {sandbox_id} is gone")
    changed = {"from_": snapshot, "disk_only": False}
    spec = SandboxSpec.model_validate_json(parent.spec).model_copy(update=changed)
    while len(children) < count:
        accepted = await admit(context, caller, spec, f"{request_id}/{len(children)}")
        children.append(accepted if isinstance(accepted, str) else accepted.id)


async def _await_child(context: Services, tenant: str, child: str) -> None:
    """Until it runs, or is frozen for want of room."""
    async with aclosing(control.changes(context, tenant, child)) as records:
        while not (record := await anext(records)).last_worker and record.state != "frozen":
            control.check_usable(record)
            if record.state == "queued" and not record.worker and not await _fits(context, record):
                await context.ledger.sandboxes.freeze_queued(child)


async def _fits(context: Services, child: JobRecord) -> bool:
    view, key = await context.view(), child.lane
    if view.now - child.queued > _PLACED_WITHIN * 1000:  # the room is held for others
        return False
    share = view.shares.get(key.tenant, Share())
    return share.allows(share.used.plus(key.need)) and any(
        host.state == "ready" and host.suits(key) and host.free.holds(key.need) for host in view.hosts
    )

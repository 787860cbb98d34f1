"""Fork a sandbox: take a snapshot, and admit sandboxes that start from it."""

import secrets
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

from sandfleet.errors import NotFound, Pending, SandfleetError, Unavailable
from sandfleet.models.sandboxes import SandboxSpec, SandboxStatus
from sandfleet_store.ledger.jobs.record import JobRecord
from sandfleet_store.ledger.scheduling.view import Share, View

from ..admission.pipeline import Admitter
from .control import SandboxControl, check_usable

_KEEP_SNAPSHOT = 300.0  # until the children hold it
_PLACED_WITHIN = 5.0


async def fork(
    parent: SandboxControl, actor: str, count: int, request_id: str | None, is_abandoned: Callable[[], bool]
) -> list[SandboxStatus]:
    """`is_abandoned` says whether its client is known not to repeat the request."""
    children: list[SandboxControl] = []
    try:
        async for child_id in _admit_children(parent, actor, count, request_id or secrets.token_hex()):
            children.append(replace(parent, id=child_id))
        for child in children:
            await _await_start(child)
    except SandfleetError as error:
        is_repeated = isinstance(error, Pending | Unavailable) and request_id and not is_abandoned()
        if not is_repeated:
            for child in children:
                await parent.backends.ledger.jobs.cancel(child.tenant, child.id, f"its fork failed: {error}")
        raise
    return [await child.status() for child in children]


async def _admit_children(
    parent: SandboxControl, actor: str, count: int, request_id: str
) -> AsyncIterator[str]:
    """A repeat of the request finds the children that it has made, and makes the rest from their snapshot."""
    jobs, made = parent.backends.ledger.jobs, list[str]()
    await parent.record()
    while len(made) < count and (child := await jobs.made_by(parent.tenant, f"{request_id}/{len(made)}")):
        made.append(child)
        yield child
    if made:
        snapshot = (await replace(parent, id=made[0]).record()).origin
    else:
        snapshot = await parent.snapshot(_KEEP_SNAPSHOT, request_id)
    if (record := await jobs.find(parent.tenant, parent.id, whole=True)) is None:
        raise NotFound(f"sandbox {parent.id} is gone")
    copied: dict[str, object] = {
        "volumes": [],
        "inputs": [],
        "files": {},
    }  # the snapshot has them as they are now
    copied["on_expiry"] = record.on_expiry
    spec = SandboxSpec.model_validate_json(record.spec).model_copy(
        update={"from_": snapshot, "disk_only": False, "idempotency_key": None, **copied}
    )
    spec = record.grant.applied_to(spec) if record.changes else spec
    # Read only now, since the snapshot counts against the tenant's quota.
    tenant = await parent.backends.ledger.tenants.known(parent.tenant)
    admitter = Admitter(parent.backends, parent.view, tenant, actor, network_was_set=True)
    for number in range(len(made), count):
        created, _ = await admitter.submit(spec, f"{request_id}/{number}")
        yield created.id


async def _await_start(child: SandboxControl) -> None:
    """Until it runs, or is frozen because no worker has room."""
    async with child.changes() as records:
        while not (record := await anext(records)).last_worker and record.state != "frozen":
            check_usable(record)
            if record.state == "queued" and not record.worker and not _fits(record, await child.view.read()):
                await child.backends.ledger.sandboxes.freeze_queued(child.id)


def _fits(child: JobRecord, view: View) -> bool:
    if view.now - child.queued > _PLACED_WITHIN * 1000:  # the room is held for others
        return False
    lane, share = child.lane, view.shares.get(child.tenant, Share())
    return share.allows(share.used.plus(lane.need)) and any(
        host.state == "ready" and host.suits(lane) and host.free.holds(lane.need) for host in view.hosts
    )

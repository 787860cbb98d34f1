"""A tenant's snapshots."""

from fastapi import APIRouter

from sandfleet.models.sandboxes import Snapshot, SnapshotPage

from ..auth import Member, Submitter
from ..paging import Cursor, Limit, page
from ..services import Shared

router = APIRouter(tags=["snapshots"])


@router.get("/snapshots")
async def list_snapshots(
    caller: Member, context: Shared, limit: Limit = 100, cursor: Cursor = None
) -> SnapshotPage:
    """Newest first. Read on while `next` is set."""

    async def read(ids: list[str]) -> dict[str, Snapshot]:
        found = [await context.ledger.snapshots.find(snapshot_id) for snapshot_id in ids]
        return {each.id: each.report() for each in found if each and each.visible}

    snapshots, cursor = await page(context, caller.tenant, "snapshots", read, limit, cursor)
    return SnapshotPage(snapshots=snapshots, next=cursor)


@router.get("/snapshots/{snapshot_id}")
async def get_snapshot(snapshot_id: str, caller: Member, context: Shared) -> Snapshot:
    """One snapshot."""
    return (await context.ledger.snapshots.get(caller.tenant, snapshot_id)).report()


@router.delete("/snapshots/{snapshot_id}")
async def remove_snapshot(snapshot_id: str, caller: Submitter, context: Shared) -> Snapshot:
    """Nothing new can start from it. Jobs and sandboxes that need it already are not harmed."""
    snapshot = await context.ledger.snapshots.get(caller.tenant, snapshot_id)
    await context.ledger.snapshots.remove(snapshot_id)
    await context.ledger.audit.note(caller.tenant, "snapshot.removed", snapshot_id, caller.name)
    return snapshot.report()

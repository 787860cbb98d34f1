"""A tenant's snapshots."""

from fastapi import APIRouter

from sandfleet.models.sandboxes import Snapshot, SnapshotPage

from ..auth import Member, Submitter
from ..costs import Costs
from ..filters import Labels, parse_labels
from ..paging import Cursor, Limit, page
from ..services import Shared

router = APIRouter(tags=["snapshots"])


@router.get("/snapshots")
async def list_snapshots(
    caller: Member,
    services: Shared,
    costs: Costs,
    label: Labels = [],  # noqa: B006
    limit: Limit = 100,
    cursor: Cursor = None,
) -> SnapshotPage:
    """Newest first. Read on while `next` is set."""
    wanted = parse_labels(label)

    async def read(ids: list[str]) -> dict[str, Snapshot]:
        found = [await services.ledger.snapshots.find(snapshot_id) for snapshot_id in ids]
        shown = [each for each in found if each and each.visible and wanted <= each.labels.items()]
        return {each.id: each.report(await costs.of(each.id)) for each in shown}

    snapshots, cursor = await page(services.ledger.indexes, caller.tenant, "snapshots", read, limit, cursor)
    return SnapshotPage(snapshots=snapshots, next=cursor)


@router.get("/snapshots/{snapshot_id}")
async def get_snapshot(snapshot_id: str, caller: Member, services: Shared, costs: Costs) -> Snapshot:
    """One snapshot."""
    return (await services.ledger.snapshots.get(caller.tenant, snapshot_id)).report(
        await costs.of(snapshot_id)
    )


@router.delete("/snapshots/{snapshot_id}")
async def remove_snapshot(snapshot_id: str, caller: Submitter, services: Shared, costs: Costs) -> Snapshot:
    """Nothing new can start from it. Jobs and sandboxes that need it already are not harmed."""
    snapshot = await services.ledger.snapshots.get(caller.tenant, snapshot_id)
    cost = await costs.of(snapshot_id)
    await services.ledger.snapshots.remove(snapshot_id)
    await services.ledger.audit.note(caller.tenant, "snapshot.removed", snapshot_id, caller.name)
    return snapshot.report(cost)

"""A tenant's volumes. Their files are reached through a job or a sandbox that mounts them."""

from fastapi import APIRouter

from sandfleet.models.volumes import Volume, VolumePage
from sandfleet_store.ledger.connection import datetime_of, ms
from sandfleet_store.ledger.storage.costs import CostReader
from sandfleet_store.ledger.storage.volumes import VolumeRecord

from ..auth import Member, Submitter
from ..costs import Costs
from ..filters import Search, is_found
from ..paging import Cursor, Limit, page
from ..services import Services, Shared

router = APIRouter(tags=["volumes"])


async def _report(record: VolumeRecord, services: Services, costs: CostReader) -> Volume:
    keep = ms(services.backends.settings.keep_caches)
    return Volume(
        **record.model_dump(include={"name", "cache", "holder", "saved_by"}),
        **record.document.model_dump(),
        version=record.number,
        stored_bytes=sum(await costs.of(record.version)) if record.version else 0,
        waiting=max(record.in_line - 1, 0),
        created_at=datetime_of(record.created),
        saved_at=datetime_of(record.saved) if record.saved else None,
        used_at=datetime_of(record.used),
        expires_at=datetime_of(record.used + keep) if record.cache else None,
    )


@router.get("/volumes")
async def list_volumes(
    caller: Member,
    services: Shared,
    costs: Costs,
    search: Search = "",
    limit: Limit = 100,
    cursor: Cursor = None,
) -> VolumePage:
    """Newest first. Read on while `next` is set."""

    async def read(ids: list[str]) -> dict[str, Volume]:
        names = [name for id in ids if is_found(search, name := id.partition(":")[2])]
        found = await services.ledger.volumes.read(caller.tenant, names)
        return {
            f"{caller.tenant}:{name}": await _report(each, services, costs) for name, each in found.items()
        }

    volumes, cursor = await page(services.ledger.indexes, caller.tenant, "volumes", read, limit, cursor)
    return VolumePage(volumes=volumes, next=cursor)


@router.get("/volumes/{name}")
async def get_volume(name: str, caller: Member, services: Shared, costs: Costs) -> Volume:
    """One volume."""
    return await _report(await services.ledger.volumes.get(caller.tenant, name), services, costs)


@router.delete("/volumes/{name}")
async def remove_volume(name: str, caller: Submitter, services: Shared, costs: Costs) -> Volume:
    """Delete a volume that nobody holds. Jobs and sandboxes that have mounted it keep their copies."""
    volume = await _report(await services.ledger.volumes.get(caller.tenant, name), services, costs)
    await services.ledger.volumes.remove(caller.tenant, name, caller.name)
    return volume

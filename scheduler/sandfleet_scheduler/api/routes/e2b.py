"""The switch of the E2B front."""

from fastapi import APIRouter

from sandfleet.models.http.e2b import E2bStatus, SwitchE2b

from ..auth import Member, Operator
from ..services import Shared

router = APIRouter(tags=["workers"])


@router.get("/e2b")
async def get_e2b(caller: Member, services: Shared) -> E2bStatus:
    """Whether this server also speaks E2B's protocol."""
    return services.e2b.status()


@router.put("/e2b")
async def set_e2b(asked: SwitchE2b, caller: Operator, services: Shared) -> E2bStatus:
    """For the embedded fleet. On any other, the setting `e2b` decides."""
    services.e2b.turn(on=asked.enabled)
    return services.e2b.status()

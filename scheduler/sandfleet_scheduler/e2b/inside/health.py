"""What `is_running` asks."""

from fastapi import APIRouter, Request

from ..context import Current
from .target import find_target

router = APIRouter()


@router.get("/health", status_code=204)
async def check_health(request: Request, session: Current) -> None:
    """A sandbox that the fleet has frozen by itself counts as running, since its next use wakes it."""
    await find_target(request, session, wake=False)

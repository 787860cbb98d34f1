"""The list of a tenant's sandboxes."""

from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import APIRouter, Query, Response
from pydantic import AwareDatetime

from sandfleet import SandboxStatus
from sandfleet.errors import InvalidRequest

from ..context import Current
from .paging import Limit, Token, page
from .reports import listed, state_of, template_of

router = APIRouter()

_STATES = {"running", "paused"}


def _labels(metadata: str) -> dict[str, str]:
    """The SDKs quote each name and value, and then encode all of them as a query."""
    return {unquote(name): unquote(value) for name, value in parse_qsl(metadata, keep_blank_values=True)}


@router.get("/v2/sandboxes")
async def list_sandboxes(
    session: Current,
    response: Response,
    metadata: str = "",
    state: Annotated[list[str], Query()] = [],  # noqa: B006
    order: Literal["asc", "desc"] = "desc",
    started_after: Annotated[AwareDatetime | None, Query(alias="startedAfter")] = None,
    template: str | None = None,
    limit: Limit = 100,
    token: Token = None,
) -> list[dict[str, Any]]:
    states = {each for given in state for each in given.split(",")} or _STATES
    if unknown := states - _STATES:
        raise InvalidRequest(f"state: {min(unknown)!r:.80} is neither `running` nor `paused`")

    def matches(status: SandboxStatus) -> bool:
        is_late = started_after is None or status.created_at >= started_after
        return state_of(status) in states and is_late and template in (None, template_of(status))

    found = (each async for each in session.fleet.sandboxes(labels=_labels(metadata)) if matches(each))
    return list(map(listed, await page(found, limit, token, response, newest_first=order == "desc")))


@router.get("/sandboxes")
async def list_running(session: Current, metadata: str = "") -> list[dict[str, Any]]:
    found = session.fleet.sandboxes(labels=_labels(metadata))
    return [listed(each) async for each in found if state_of(each) == "running"]

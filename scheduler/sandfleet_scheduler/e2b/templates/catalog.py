"""Look up, list and delete templates. To E2B's SDKs, a snapshot is one too."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Query, Response

from sandfleet.errors import NotFound

from ..context import Current, Session
from ..control.names import DEFAULT_TAG, find_version, parse_reference
from ..control.paging import Limit
from ..control.snapshots import find_snapshots
from . import marks
from .reports import built, described, public_name, unbuilt
from .tags import whole_template

router = APIRouter()

T = TypeVar("T")
Report = dict[str, Any]
_Token = Annotated[str | None, Query(alias="nextToken", max_length=100)]
_Filter = Annotated[list[str] | None, Query()]


def _page(
    entries: Sequence[T], place: Callable[[T], str], limit: int, after: str | None, response: Response
) -> list[T]:
    rest = sorted((each for each in entries if after is None or place(each) > after), key=place)
    if len(rest) > limit:
        response.headers["x-next-token"] = place(rest[limit - 1])
    return rest[:limit]


async def _own_names(session: Session) -> list[str]:
    return [each.name for each in await session.fleet.templates() if not each.stock]


async def _describe(session: Session, names: Sequence[str]) -> list[Report]:
    found = []
    for name in names:
        with suppress(NotFound):  # it has just been removed
            found.append(described(await session.fleet.template_versions(name)))
    return found


@router.get("/templates")
async def list_all_templates(session: Current) -> list[Report]:
    return await _describe(session, await _own_names(session))


@router.get("/v2/templates")
async def list_templates(
    session: Current, response: Response, limit: Limit = 100, token: _Token = None
) -> list[Report]:
    """The tenant's own, by name."""
    return await _describe(session, _page(await _own_names(session), str, limit, token, response))


@router.get("/templates/aliases/{reference:path}")
async def look_up(reference: str, session: Current) -> Report:
    try:
        version = await find_version(session, reference)
    except NotFound:
        if not (snapshots := await find_snapshots(session, reference)):
            raise
        return {"templateID": snapshots[0].id, "public": False}
    return {"templateID": public_name(version), "public": version.stock}


@router.get("/v2/templates/{reference:path}")
async def get_template(reference: str, session: Current) -> Report:
    return described(await session.fleet.template_versions(whole_template(session, reference)))


@router.get("/templates/{reference:path}/builds")
async def list_builds(
    reference: str,
    session: Current,
    response: Response,
    statuses: _Filter = None,
    tags: _Filter = None,
    limit: Limit = 100,
    token: _Token = None,
) -> list[Report]:
    """Newest first: its versions, and the builds that have made none, for as long as their jobs are kept."""
    fleet, name = session.fleet, whole_template(session, reference)
    found, tagged = [], await fleet.template_tags(name)
    for version in await fleet.template_versions(name):
        own = [each.tag for each in tagged if each.version == version.version and each.tag != DEFAULT_TAG]
        found.append(built(version) | {"tags": [DEFAULT_TAG] * version.current + own})
    async for job in fleet.jobs(labels={marks.TEMPLATE: name}):
        if job.state != "succeeded" and marks.is_build_id(job.labels.get(marks.BUILD, "")):
            found.append(unbuilt(job) | {"tags": []})
    if states := {each for given in statuses or () for each in given.split(",")}:
        found = [each for each in found if each["status"] in states]
    if wanted := {each.strip().lower() for given in tags or () for each in given.split(",")}:
        found = [each for each in found if wanted.intersection(each["tags"])]

    def place(build: Report) -> str:
        return f"{10**15 - round(build['createdAt'].timestamp() * 1000):016}-{build['buildID']}"

    return _page(found, place, limit, token, response)


@router.delete("/templates/{reference:path}", status_code=204)
async def remove_template(reference: str, session: Current) -> None:
    """The template and the snapshots of that name, or else the name would still give a sandbox."""
    snapshots = await find_snapshots(session, reference)
    try:
        version = await find_version(session, reference)
        is_whole = parse_reference(reference, session.caller.tenant).tag == DEFAULT_TAG
        if not snapshots or (is_whole and not version.stock):  # alone, a tag or a stock template is refused
            await session.fleet.remove_template(whole_template(session, reference))
    except NotFound:
        if not snapshots:
            raise NotFound(f"there is no template or snapshot {reference!r:.80}") from None
    for snapshot in snapshots:
        await session.fleet.remove_snapshot(snapshot.id)

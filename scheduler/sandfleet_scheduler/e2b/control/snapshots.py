"""Snapshots, which E2B's SDKs use like templates: by an id or a name, each with a tag."""

import re
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import Field

from sandfleet import Snapshot
from sandfleet.errors import Conflict, NotFound

from .. import labels
from ..context import Current, Session
from ..ids import native_id
from ..messages import Message
from .names import names_a_template
from .paging import Limit, Token, page
from .reports import template_of

router = APIRouter()

_FOR_GOOD = "3650d"
_ID = re.compile(r"(snap_[0-9a-f]{25})(:default)?")


class _Take(Message):
    name: Annotated[str, Field(max_length=256)] = ""
    memory: bool = True


def _tagged(name: str) -> str:
    return name if ":" in name else f"{name}:default"


def _report(snapshot: Snapshot) -> dict[str, Any]:
    name = snapshot.labels.get(labels.NAME)
    return {"snapshotID": f"{snapshot.id}:default", "names": [name] if name else []}


async def find_snapshots(session: Session, reference: str) -> list[Snapshot]:
    """Those that an id or a name stands for, newest first."""
    if not (match := _ID.fullmatch(reference)):
        return [each async for each in session.fleet.snapshots(labels={labels.NAME: _tagged(reference)})]
    try:
        return [await session.fleet.get_snapshot(match[1])]
    except NotFound:
        return []


@router.post("/sandboxes/{sandbox_id}/snapshots", status_code=201)
async def create_snapshot(sandbox_id: str, session: Current, asked: _Take | None = None) -> dict[str, Any]:
    box, status = await session.find(sandbox_id)
    asked = asked or _Take()
    if status.paused:
        raise Conflict(f"sandbox {sandbox_id} is paused; connect to it first")
    if asked.name and await names_a_template(session, asked.name):
        raise Conflict(f"{asked.name!r:.80} names a template; give the snapshot another name")
    own: dict[str, str | bool] = {
        labels.SANDBOX: box.id,
        labels.TEMPLATE: template_of(status),
        labels.NAME: asked.name and _tagged(asked.name),
        labels.DISK_ONLY: not asked.memory,
    }
    if status.state != "running":  # or two snapshots of a frozen sandbox would be one
        async with session.waiting_for(box):
            await box.resume()
    return _report(await box.snapshot(expires=_FOR_GOOD, labels=labels.with_metadata({}, own)))


@router.get("/snapshots")
async def list_snapshots(
    session: Current,
    response: Response,
    sandbox_id: Annotated[str | None, Query(alias="sandboxID")] = None,
    name: str | None = None,
    limit: Limit = 100,
    token: Token = None,
) -> list[dict[str, Any]]:
    """Those that were taken through this front."""
    try:
        wanted = {labels.SANDBOX: native_id(sandbox_id)} if sandbox_id else {}
    except NotFound:
        return []

    def matches(snapshot: Snapshot) -> bool:
        own = snapshot.labels.get(labels.NAME, "")
        names = (None, own, own.partition(":")[0], snapshot.id, f"{snapshot.id}:default")
        return labels.SANDBOX in snapshot.labels and name in names

    found = (each async for each in session.fleet.snapshots(labels=wanted) if matches(each))
    return list(map(_report, await page(found, limit, token, response)))

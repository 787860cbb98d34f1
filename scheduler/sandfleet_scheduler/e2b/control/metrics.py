"""What sandboxes use of their CPUs, memory and disks."""

import math
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Query

from sandfleet import MetricsSample, SandboxStatus
from sandfleet.errors import InvalidRequest, NotFound
from sandfleet_store.runtime.aio import for_each_concurrently

from ...api.middleware.calls import current
from ..context import Current
from ..ids import public_id

router = APIRouter()

UnixTime = Annotated[int | None, Query(ge=0)]
_MOST_SANDBOXES, _AT_ONCE = 100, 16


@router.get("/sandboxes/metrics")
async def list_latest(session: Current, sandbox_ids: Annotated[list[str], Query()]) -> dict[str, Any]:
    """The latest sample of each that runs. Any other is left out."""
    ids, latest = {each for given in sandbox_ids for each in given.split(",")}, {}
    if len(ids) > _MOST_SANDBOXES:
        raise InvalidRequest(f"sandbox_ids: give at most {_MOST_SANDBOXES}")

    async def read(id: str) -> None:
        with suppress(NotFound, InvalidRequest):  # one guest that gives no figures must not hide the others
            box, status = await session.find(id)
            if samples := await box.metrics():
                latest[public_id(status.id)] = _metric(samples[-1], status)

    async def measured(id: str) -> None:
        await current.get().turn.measure(read(id))

    await for_each_concurrently(_AT_ONCE, measured, ids)
    return {"sandboxes": latest}


@router.get("/sandboxes/{sandbox_id}/metrics")
async def get_metrics(
    sandbox_id: str, session: Current, start: UnixTime = None, end: UnixTime = None
) -> list[dict[str, Any]]:
    """Both bounds are whole seconds, and are included."""
    first, last = start or 0, math.inf if end is None else end
    if first > last:
        raise InvalidRequest("start: must not be after `end`")
    box, status = await session.find(sandbox_id)
    return [
        _metric(each, status) for each in await box.metrics() if first <= int(each.at.timestamp()) <= last
    ]


def _metric(sample: MetricsSample, status: SandboxStatus) -> dict[str, Any]:
    return {
        "timestamp": sample.at.replace(microsecond=0),
        "timestampUnix": int(sample.at.timestamp()),
        "cpuCount": status.cpus,
        "cpuUsedPct": sample.cpu_percent,
        "memUsed": sample.memory_used,
        "memTotal": sample.memory_total,
        "memCache": sample.memory_cached,
        "diskUsed": sample.disk_used,
        "diskTotal": sample.disk_total,
    }

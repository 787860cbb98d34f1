"""What tenants have used, for billing."""

import asyncio
import base64
import math
from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Query, Response

from sandfleet.errors import InvalidRequest
from sandfleet.models.fleet import NAME
from sandfleet.models.spec.validation import SchemaHints
from sandfleet.models.usage import (
    ALL_TENANTS,
    GROUPING,
    MOST_ROWS,
    UsageReport,
    check_grouping,
    parse_time,
)
from sandfleet_store.ledger.connection import datetime_of
from sandfleet_store.runtime.thread_time import measured
from sandfleet_store.usage.store import first_kept_day
from sandfleet_store.usage.totals import GroupPage, UsageQuery

from ..auth import Member
from ..middleware.calls import ClientGone, current, take_turn
from ..services import Shared
from .tenants import visible_tenant

router = APIRouter(tags=["usage"])

_HOUR = 3600
_USUAL_DAYS = 30
_TIME = "A month, a day or a time in ISO 8601, by default in UTC; a Unix time; or a duration before now"
_Time = Annotated[str | None, Query(description=_TIME, examples=["30d"])]
_Tenant = Annotated[
    str | None,
    Query(
        pattern=rf"{NAME}|^\*$",
        description="For operators; `*` is all. Default: your own, or all with `by=tenant`",
    ),
]
_CURSOR = "k"  # and then the last key, which may be empty


def hours_between(since: str | None, until: str | None, now: datetime, keep: float) -> range:
    """The hours since 1970 that the span touches, less those that are past their retention."""
    end = now if until is None else parse_time("until", until, now)
    start = None if since is None else parse_time("since", since, now)
    if start and until and start > end:
        raise InvalidRequest(f"since: {since} is later than `until`, {until}")
    stop = int(now.timestamp() // _HOUR) + 1 if until is None else math.ceil(end.timestamp() / _HOUR)
    first = int(start.timestamp() // _HOUR) if start else (math.ceil(stop / 24) - _USUAL_DAYS) * 24
    first = max(first, first_kept_day(now.timestamp(), keep) * 24)
    return range(first, max(first, stop))


def _key_in(cursor: str) -> str:
    try:
        return base64.urlsafe_b64decode(cursor.removeprefix(_CURSOR)).decode()
    except ValueError:
        raise InvalidRequest("cursor: it is not the `next` of a page") from None


async def _pause() -> None:
    await take_turn()
    if current.get().gone:
        raise ClientGone("the client has hung up")


@router.get("/usage", response_model=UsageReport)
async def get_usage(
    caller: Member,
    services: Shared,
    since: _Time = None,
    until: _Time = None,
    by: Annotated[str, SchemaHints(pattern=GROUPING), Query()] = "day",
    tenant: _Tenant = None,
    limit: Annotated[int, Query(ge=1, le=MOST_ROWS)] = 10_000,
    cursor: Annotated[str | None, Query(pattern=rf"^{_CURSOR}[A-Za-z0-9_=-]*$", max_length=6000)] = None,
) -> Response:
    """CPU time, memory, storage and traffic in whole hours, by default of the last 30 days."""
    check_grouping(by)
    if tenant == ALL_TENANTS:
        caller.need("operator")
    if tenant == ALL_TENANTS or (by == "tenant" and tenant is None and caller.is_operator):
        tenant, tenants = None, await services.ledger.tenants.names()
    else:
        tenants = [tenant := (await visible_tenant(caller, services, tenant)).name]
    now = datetime_of(await services.ledger.connection.now())
    hours = hours_between(since, until, now, services.settings.keep_usage)
    # Today's later hours are empty. With them it is a whole day, which is quicker to read.
    read = range(hours.start, hours.stop + 24) if hours and hours.stop * _HOUR > now.timestamp() else hours
    page = GroupPage(limit, None if cursor is None else _key_in(cursor))
    query = UsageQuery(services.backends.usage, by, read, page, _pause)
    for name in tenants:
        await query.add(name)

    def write() -> str:
        rows, last = page.finish()
        report = {
            "since": datetime_of(hours.start * _HOUR * 1000),
            "until": datetime_of(hours.stop * _HOUR * 1000),
            "by": by,
            "tenant": tenant,
            "rows": [{"key": key, **amounts.public()} for key, amounts in rows],
            "total": page.total.public(),
            "next": None if last is None else _CURSOR + base64.urlsafe_b64encode(last.encode()).decode(),
        }
        return UsageReport.model_validate(report).model_dump_json()

    return Response(await asyncio.to_thread(measured(write)), media_type="application/json")

"""The clients' call about usage."""

from __future__ import annotations

import math
from datetime import date, datetime, timedelta

import sandfleet

from . import models
from .transport.connections import run_sync
from .transport.session import ApiSession

Moment = datetime | date | timedelta | str | float | None


def _as_text(moment: Moment) -> str | None:
    if isinstance(moment, datetime):
        return (moment if moment.tzinfo else moment.astimezone()).isoformat()
    if isinstance(moment, timedelta):
        return f"{moment.total_seconds():f}s"
    return None if moment is None else str(moment)


class AsyncUsageCalls:
    _session: ApiSession

    async def usage(
        self, *, since: Moment = None, until: Moment = None, by: str = "day", tenant: str | None = None
    ) -> sandfleet.UsageReport:
        """What was used in that time, by `day`, `template`, `tenant` or `label:KEY`."""
        models.usage.check_grouping(by)

        async def page(since: Moment, until: Moment, cursor: str | None) -> sandfleet.UsageReport:
            params = {"since": _as_text(since), "until": _as_text(until), "by": by, "tenant": tenant}
            paging = {"limit": models.usage.MOST_ROWS, "cursor": cursor}
            return await self._session.fetch(
                sandfleet.UsageReport, "GET", "/v1/usage", params=params | paging
            )

        last = first = await page(since, until, None)
        if first.next is None:
            return first
        rows = list(first.rows)
        while last.next is not None:
            last = await page(first.since, first.until, last.next)
            rows += last.rows
        # Work that runs has gone on between the pages, so no page's total need be that of these rows.
        total = {
            name: (math.fsum if isinstance(value, float) else sum)(getattr(row, name) for row in rows)
            for name, value in first.total
        }
        return last.model_copy(update={"rows": rows, "total": sandfleet.UsageTotals.model_validate(total)})


class UsageCalls:
    _async: AsyncUsageCalls

    def usage(
        self, *, since: Moment = None, until: Moment = None, by: str = "day", tenant: str | None = None
    ) -> sandfleet.UsageReport:
        """What was used in that time, by `day`, `template`, `tenant` or `label:KEY`.

        A time is a date in UTC, a datetime, a Unix time, a timedelta before now, or text such as `2027-01`
        or `7d`. The default is the last 30 days. The report covers whole hours, and says which. An operator
        may name another `tenant`, or `*` for all, which is the default with `by="tenant"`.
        """
        return run_sync(self._async.usage(since=since, until=until, by=by, tenant=tenant))

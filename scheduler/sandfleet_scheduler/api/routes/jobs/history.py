"""A tenant's backlog, throughput and latency over time."""

from collections import Counter
from collections.abc import Collection
from datetime import datetime
from itertools import accumulate

from fastapi import APIRouter
from pydantic import Field

from sandfleet.models.results import FINAL_STATES, ResponseModel
from sandfleet_store.ledger.accounts.history import BIN_RATIO, SPANS, HistoryPoint, SpanName
from sandfleet_store.ledger.connection import datetime_of

from ...auth import Member
from ...services import Shared

router = APIRouter(tags=["jobs"])


class Percentiles(ResponseModel):
    """Seconds, to within a tenth, over the jobs that ran and were not cancelled."""

    p50: float
    p95: float


class Period(ResponseModel):
    start: datetime
    queued: int = Field(description="The most jobs and sandboxes seen waiting or held")
    running: int = Field(description="The most jobs and sandboxes seen on workers")
    ended: dict[str, int] = Field(description="Jobs by final state")
    wait: Percentiles | None = Field(description="From the queue to a worker, for a job's last attempt")
    total: Percentiles | None = Field(description="From submit to result")


class History(ResponseModel):
    step: int = Field(description="Seconds in each period")
    periods: list[Period] = Field(description="Oldest first; the last is still going on")
    overall: Period


def percentiles(counts: Counter[int]) -> Percentiles | None:
    bins = sorted(counts.items())
    if not bins:
        return None
    ranks = list(accumulate(n for _, n in bins))

    def seconds(percent: int) -> float:
        place = next(place for place, rank in enumerate(ranks) if rank * 100 >= ranks[-1] * percent)
        return float(round(BIN_RATIO ** (bins[place][0] + 0.5) / 1000, 4))

    return Percentiles(p50=seconds(50), p95=seconds(95))


def _period(start: int, points: Collection[HistoryPoint]) -> Period:
    return Period(
        start=datetime_of(start),
        queued=max(point.queued for point in points),
        running=max(point.running for point in points),
        ended={state: sum(point.ended[state] for point in points) for state in sorted(FINAL_STATES)},
        wait=percentiles(sum((point.wait for point in points), Counter())),
        total=percentiles(sum((point.total for point in points), Counter())),
    )


@router.get("/history")
async def get_history(caller: Member, services: Shared, span: SpanName = "1h") -> History:
    """The tenant's backlog, throughput and latency. A job counts in the period in which it ended."""
    points = await services.ledger.history.read(caller.tenant, SPANS[span])
    return History(
        step=SPANS[span].step // 1000,
        periods=[_period(start, [point]) for start, point in points.items()],
        overall=_period(min(points), points.values()),
    )

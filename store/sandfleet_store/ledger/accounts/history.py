"""Each tenant's recent past, in rings of a fixed length. It is read off the ledger after jobs have ended."""

import json
from collections import Counter
from typing import Literal, NamedTuple, Self

from sandfleet.models.results import FINAL_STATES

from ..connection import FORMAT, LedgerSection, key

SpanName = Literal["15m", "1h", "24h", "7d"]
# A duration of d milliseconds counts in the bin floor(log(d, BIN_RATIO)).
BIN_RATIO = 2**0.25
_JOBS_AT_ONCE = 100


class Span(NamedTuple):
    step: int  # milliseconds
    length: int  # points


SPANS: dict[SpanName, Span] = {
    "15m": Span(10_000, 90),
    "1h": Span(60_000, 60),
    "24h": Span(900_000, 96),
    "7d": Span(7_200_000, 84),
}


class HistoryPoint(NamedTuple):
    queued: int  # at its peak
    running: int
    ended: Counter[str]  # jobs, by final state
    wait: Counter[int]  # jobs, by the bin of their time in the queue
    total: Counter[int]  # and of their time from submit to end

    @classmethod
    def read(cls, counts: Counter[str]) -> Self:
        def bins(prefix: str) -> Counter[int]:
            return Counter(
                {int(k.removeprefix(prefix)): n for k, n in counts.items() if k.startswith(prefix)}
            )

        ended = Counter({state: counts[state] for state in FINAL_STATES})
        return cls(counts["queued"], counts["running"], ended, bins("wait|"), bins("total|"))


class HistoryRings(LedgerSection):
    async def record(self) -> bool:
        """Any server may call this, and each job still counts once. True while more jobs wait to be added."""
        spans = [span._asdict() for span in SPANS.values()]
        return bool(
            await self._run(
                "accounts/record_history", format=FORMAT, spans=spans, bin_ratio=BIN_RATIO, most=_JOBS_AT_ONCE
            )
        )

    async def read(self, tenant: str, span: Span) -> dict[int, HistoryPoint]:
        """Every point up to now, by the millisecond at which it begins."""
        with self._connection.redis() as redis:
            reading = redis.pipeline(transaction=False).time().hvals(key("history", tenant, span.step))
            reading.hmget(key("tenant", tenant), "queued", "used_slots")
            (seconds, _), stored, levels = await reading.execute()
        found = {counts.pop("index"): counts for counts in map(json.loads, stored)}
        newest = seconds * 1000 // span.step
        indexes = range(newest - span.length + 1, newest + 1)
        points = {index * span.step: Counter[str](found.get(index, {})) for index in indexes}
        # The newest point may be too young to have been recorded.
        points[newest * span.step] |= Counter(queued=int(levels[0] or 0), running=int(levels[1] or 0))
        return {start: HistoryPoint.read(counts) for start, counts in points.items()}

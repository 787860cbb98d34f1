"""The scheduler's side of the ledger."""

from collections.abc import Sequence
from typing import NamedTuple

from ..connection import LedgerSection, key, ms
from ..jobs.record import JobRecord
from .mirror import Mirror
from .view import View

DELIVERIES = 3


class Choice(NamedTuple):
    """A job for a worker, and where that leaves the turns of fair share."""

    job: str
    worker: str
    turn: float = 0.0
    floor: float = 0.0


class Assignment(NamedTuple):
    job: str
    attempt: int
    worker: str


class Backlog(LedgerSection):
    async def view(self, depth: int = 0) -> View:
        """With a `depth`, lanes come with up to that many jobs each."""
        return View.read(await self._run("scheduling/read_view", depth=depth))

    def mirror(self, depth: int) -> Mirror:
        """For one who needs the view after every change."""
        return Mirror(self._connection, depth)

    async def assign(self, choices: Sequence[Choice], claim_within: float) -> list[Assignment]:
        """Bind the choices in order, up to the first that no longer holds."""
        asked = [choice._asdict() for choice in choices]
        attempts = await self._run("scheduling/assign", choices=asked, claim_within=ms(claim_within))
        answered = zip(choices, attempts, strict=False)
        return [Assignment(c.job, attempt, c.worker) for c, attempt in answered if attempt]

    async def redeliver(self, claim_within: float) -> list[Assignment]:
        found = await self._run("scheduling/redeliver", tries=DELIVERIES, claim_within=ms(claim_within))
        return [Assignment(**assignment) for assignment in found]

    async def preempt(self, jobs: Sequence[str]) -> None:
        await self._run("scheduling/preempt", ids=jobs)

    async def end_stranded(self, grace: float) -> None:
        await self._run("scheduling/end_stranded", grace=ms(grace))

    async def end_backoff(self) -> None:
        await self._run("scheduling/end_backoff")

    async def changed(self, timeout: float) -> None:
        """Wait for a change that may let a job be placed."""
        await self._call("BLPOP", key("wake"), max(round(timeout, 3), 0.01))

    async def position_in_lane(self, record: JobRecord) -> int:
        return int(await self._call("ZRANK", key("lane", record.lane_name), record.id) or 0)

    async def counts(self) -> dict[str, int]:
        """The fleet's counters, for metrics."""
        return {name: int(value) for name, value in (await self._connection.hash("counts")).items()}

    async def oldest(self) -> dict[int, float]:
        """By priority, the seconds that its oldest queued job has waited."""
        found = await self._run("scheduling/read_oldest")
        return {int(level): waited / 1000 for level, waited in found.items()}

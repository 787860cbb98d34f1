"""The scores of those of a batch's jobs that are in the ledger."""

from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from sandfleet.errors import TooLarge
from sandfleet.models.batches import BatchStatus
from sandfleet.models.results import Score
from sandfleet.models.scores import BatchScores, Scoreboard, Scores
from sandfleet_store.ledger import Ledger
from sandfleet_store.ledger.jobs.record import JobRecord

from .middleware.calls import take_turn
from .paging import page

_MOST_ROWS = 10_000
_MOST_NUMBERS = 1_000_000


class _Try(NamedTuple):
    line: str
    labels: dict[str, str]
    score: Score | None


async def read_scores(
    ledger: Ledger, tenant: str, batch: BatchStatus, group_by: Sequence[str]
) -> BatchScores:
    items: dict[str, dict[int, _Try]] = defaultdict(dict)
    seen, begun, numbers = set[str](), set[tuple[str, int]](), 0
    async for job in _newest_first(ledger, tenant, batch.id):
        seen.add(job.counts_as or job.item or job.id)
        # A newer job stands for one that errored, and a newer first try for all that came before it.
        if not job.task or not begun.isdisjoint(((job.task, 0), (job.task, job.rerun))):
            continue
        begun.add((job.task, job.rerun))
        if job.done:
            labels, score = {label: job.labels.get(label, "") for label in group_by}, job.score
            items[job.task][job.rerun] = _Try(job.task.partition(" ")[0], labels, score)
            numbers += len(score) if isinstance(score, dict) else 1
            if numbers > _MOST_NUMBERS:
                raise _too_many()
    reruns = sum(len(tries.keys() - {0}) for tries in items.values())
    return BatchScores(
        jobs=sum(map(len, items.values())),
        partial=len(seen) < batch.total,
        first=await _scores([tries[0] for tries in items.values() if 0 in tries], group_by),
        reruns=reruns,
        latest=await _scores([tries[max(tries)] for tries in items.values()], group_by) if reruns else None,
    )


async def _newest_first(ledger: Ledger, tenant: str, batch: str) -> AsyncIterator[JobRecord]:
    async def read(ids: list[str]) -> dict[str, JobRecord]:
        found = await ledger.jobs.read(tenant, ids, without=("spec", "result", "grade_result"))
        standings = await ledger.batches.standings(batch, ids)
        return {id: record for id, record in found.items() if record and standings[id] != "dropped"}

    cursor = None
    while True:
        records, cursor = await page(ledger.indexes, batch, "members", read, 1000, cursor)
        for record in records:
            yield record
        if cursor is None:
            return


async def _scores(tries: Sequence[_Try], group_by: Sequence[str]) -> Scores | None:
    lines: dict[str, list[_Try]] = defaultdict(list)
    for each in tries:
        lines[each.line].append(each)
    board = Scoreboard(max(map(len, lines.values()), default=1), group_by)
    for runs in lines.values():
        await take_turn()
        board.add_line(runs[0].labels, [run.score for run in runs])
        if board.rows > _MOST_ROWS:
            raise _too_many()
    return board.scores()


def _too_many() -> TooLarge:
    return TooLarge(
        "the batch has too many groups or names of scores; `sandfleet batch --summary` has them all"
    )

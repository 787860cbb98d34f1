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
    rerun: int
    task: str
    labels: dict[str, str]
    score: Score | None


async def read_scores(
    ledger: Ledger, tenant: str, batch: BatchStatus, group_by: Sequence[str]
) -> BatchScores:
    items: dict[str, dict[int, _Try]] = defaultdict(dict)
    seen, numbers = set(), 0
    async for job in _newest_first(ledger, tenant, batch.id):
        if (item := job.item or job.id) in seen:  # it errored, and a newer job stands for it
            continue
        seen.add(item)
        if job.task and job.done:
            labels = {label: job.labels.get(label, "") for label in group_by}
            items[item.partition(".")[0]][job.rerun] = done = _Try(job.rerun, job.task, labels, job.score)
            if (
                numbers := numbers + (len(done.score) if isinstance(done.score, dict) else 1)
            ) > _MOST_NUMBERS:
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
        return {id: record for id, record in found.items() if record}

    cursor = None
    while True:
        records, cursor = await page(ledger.indexes, batch, "members", read, 1000, cursor)
        for record in records:
            yield record
        if cursor is None:
            return


async def _scores(tries: Sequence[_Try], group_by: Sequence[str]) -> Scores | None:
    tasks: dict[str, list[_Try]] = defaultdict(list)
    for each in tries:
        tasks[each.task].append(each)
    board = Scoreboard(max(map(len, tasks.values()), default=1), group_by)
    for runs in tasks.values():
        await take_turn()
        board.add_line(runs[0].labels, [run.score for run in runs])
        if board.rows > _MOST_ROWS:
            raise _too_many()
    return board.scores()


def _too_many() -> TooLarge:
    return TooLarge(
        "the batch has too many groups or names of scores; `sandfleet batch --summary` has them all"
    )

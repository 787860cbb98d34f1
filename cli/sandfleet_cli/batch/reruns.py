"""Which items `--rerun failed` tries again."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sandfleet.models.batches import BatchEntry
from sandfleet.models.scores import passes

from .graph import JobGraph
from .plan import BatchPlan, PlannedRun
from .results import ResultsFile, undelivered

_RAN = ("succeeded", "failed", "timed_out")


def _has_failed(result: Mapping[str, Any]) -> bool:
    if result["state"] not in _RAN:
        return False
    if result.get("grade"):
        return not passes(result["score"])
    return result["state"] != "succeeded" or bool(undelivered(result))


def _standings(plan: BatchPlan, results: ResultsFile) -> Iterator[tuple[PlannedRun, BatchEntry, int, bool]]:
    """Each item with the number of its latest try, and whether that failed. Parents come first."""
    for item, entry in zip(plan.as_submitted(), plan.entries(), strict=True):
        if json.loads(entry.job).get("idempotency_key"):  # it stands for one job
            continue
        tries = [
            each
            for each in results.tries(item)
            if not each.rerun or results.outcome_of(each.job_id) != "errored"
        ]
        [(latest, result)] = results.read(tries[-1:])
        yield item, entry, latest.rerun, bool(result and _has_failed(result))


def _next_round(standings: Iterable[tuple[PlannedRun, BatchEntry, int, bool]]) -> int:
    """A round that was cut short is completed first, so that no item gets more tries than the others."""
    return min((latest + 1 for _, _, latest, failed in standings if failed), default=0)


def plan_reruns(reruns: BatchPlan, plan: BatchPlan, graph: JobGraph, results: ResultsFile) -> None:
    """Fill `reruns` with the failed items, and all that depends on them.

    A step that was rerun before is sent again too, so that its name stands for that try.
    """
    due = _next_round(_standings(plan, results))
    steps: dict[int, int] = {}
    for item, entry, latest, failed in _standings(plan, results):
        number, is_step = max(latest, due * failed), item.place in graph.steps
        if is_step:
            parents = (steps.get(parent, 0) for parent in graph.parents_of(item.place))
            number = steps[item.place] = max([number, *parents])
        if number > latest or (is_step and number):
            reruns.add_rerun(item, entry, number)

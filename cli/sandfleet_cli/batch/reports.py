"""What is made of a batch's results on request: a JUnit report, and a summary."""

import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring
from xml.sax.saxutils import quoteattr

from sandfleet import Scores, Undelivered
from sandfleet.models.results import FINAL_STATES
from sandfleet.models.scores import PLAIN, PassRates

from .graph import JobGraph
from .plan import BatchPlan, PlannedRun
from .results import ResultsFile, Tally, replacing, undelivered
from .runner import BatchRunner
from .scores import read_scores

# XML 1.0 has no way to write these.
_ILLEGAL = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_TAGS = {
    "failed": "failure",
    "timed_out": "failure",
    "errored": "error",
    "cancelled": "skipped",
    "undelivered": "error",
}


def _text(value: object) -> str:
    return _ILLEGAL.sub(lambda found: ascii(found[0])[1:-1], str(value))


def _case(
    suite: str, item: PlannedRun, title: str | None, result: Mapping[str, Any] | None, repeated: bool
) -> Element:
    labels = " ".join(f"{name}={value}" for name, value in (result or {}).get("labels", {}).items())
    name = f"{labels} (line {item.line})" if labels else f"line {item.line}"
    name = title or name + f" #{item.repeat}" * repeated
    name += f" (rerun {item.rerun})" * bool(item.rerun)
    case = Element("testcase", classname=suite, name=_text(name))
    if result is None:
        SubElement(case, "skipped", message="the batch ended before this job did")
        return case
    case.set("time", f"{result['timings'].get('run', 0) / 1000:.3f}")
    lacks = str(Undelivered.of(undelivered(result)))
    if tag := _TAGS.get("undelivered" if lacks else result["state"]):
        why = _text(lacks or result["reason"] or f"exit code {result['exit_code']}")
        SubElement(case, tag, message=why).text = f"job {result['id']} {result['state']}: {why}"
        for stream, name in (("stdout", "system-out"), ("stderr", "system-err")):
            if result[stream]:
                SubElement(case, name).text = _text(result[stream])
    return case


def write_junit(path: Path, suite: str, plan: BatchPlan, graph: JobGraph, results: ResultsFile) -> None:
    """The counts come first in the file, so they take a pass of their own, and the cases can stream."""
    suite, tally = _text(suite), results.tally(results.with_reruns(plan.in_order()))
    total = sum(1 for _ in results.with_reruns(plan.in_order()))
    counts = {**tally.counts, "undelivered": tally.undelivered}
    tagged = Counter(skipped=total - tally.counts.total())
    for state, tag in _TAGS.items():
        tagged[tag] += counts.get(state, 0)
    head = f'tests="{total}" failures="{tagged["failure"]}" errors="{tagged["error"]}"'
    with replacing(path) as file:
        file.write(f'<?xml version="1.0" encoding="UTF-8"?>\n<testsuites {head}>\n'.encode())
        file.write(f'<testsuite name={quoteattr(suite)} {head} skipped="{tagged["skipped"]}">\n'.encode())
        for item, result in results.read(results.with_reruns(plan.in_order())):
            step = graph.steps.get(item.place)
            case = _case(suite, item, step.name if step else None, result, plan.repeat > 1)
            file.write(tostring(case, "unicode").encode() + b"\n")
        file.write(b"</testsuite>\n</testsuites>\n")


def summary(
    plan: BatchPlan, results: ResultsFile, runner: BatchRunner, group_by: Sequence[str], seconds: float
) -> dict[str, Any]:
    """All is of each item's first try, except `reruns`."""
    tally, scores = runner.tally, read_scores(results, plan.in_order(), plan.repeat, group_by)
    return {
        "batch": runner.batch.id,
        "name": runner.batch.name,
        "complete": runner.complete,
        "reason": None if runner.complete else runner.batch.reason,
        "lines": plan.lines,
        "repeat": plan.repeat,
        "total": plan.total,
        **_counts(tally),
        "reused": runner.reused,
        "pass_at": _pass_at(plan, results, tally, scores) if runner.complete else None,
        "scores": scores and scores.model_dump(),
        "reruns": _reruns(plan, results, group_by),
        "seconds": round(seconds, 3),
    }


def _counts(tally: Tally) -> dict[str, Any]:
    counts = {state: tally.counts[state] for state in sorted(FINAL_STATES)}
    return {"counts": counts, "undelivered": tally.undelivered, "skipped": tally.skipped}


def _pass_at(
    plan: BatchPlan, results: ResultsFile, tally: Tally, scores: Scores | None
) -> dict[str, float] | None:
    """A job that errored, was cancelled or has a null score says nothing about its line."""
    if scores:
        stats = scores.overall.get(PLAIN)
        return stats.pass_at if stats and not stats.nulls else None
    if tally.counts["errored"] or tally.counts["cancelled"]:
        return None
    rates = PassRates(plan.repeat)
    for _, runs in itertools.groupby(plan.in_order(), lambda item: item.place):
        rates.add(plan.repeat, sum(results.outcome_of(item.job_id) == "succeeded" for item in runs))
    return rates.rates()


def _reruns(plan: BatchPlan, results: ResultsFile, group_by: Sequence[str]) -> dict[str, Any] | None:
    """The batch as it stands after each item's latest try."""
    if not (jobs := sum(bool(item.rerun) for item in results.with_reruns(plan.in_order()))):
        return None
    scores = read_scores(results, results.latest(plan.in_order()), plan.repeat, group_by)
    tally = results.tally(results.latest(plan.in_order()))
    return {"jobs": jobs, **_counts(tally), "scores": scores and scores.model_dump()}

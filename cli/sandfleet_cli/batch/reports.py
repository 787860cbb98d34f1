"""What is made of a batch's results on request: a JUnit report, and a summary."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring
from xml.sax.saxutils import quoteattr

from sandfleet import Undelivered
from sandfleet.models.results import FINAL_STATES

from .graph import JobGraph
from .plan import BatchPlan, PlannedRun
from .results import ResultsFile, replacing, undelivered
from .runner import BatchRunner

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


def write_junit(
    path: Path, suite: str, plan: BatchPlan, graph: JobGraph, results: ResultsFile, counts: Mapping[str, int]
) -> None:
    """The counts come first in the file, so they are given, and the cases can stream."""
    suite = _text(suite)
    tagged = Counter(skipped=plan.total - sum(counts.get(state, 0) for state in FINAL_STATES))
    for state, tag in _TAGS.items():
        tagged[tag] += counts.get(state, 0)
    head = f'tests="{plan.total}" failures="{tagged["failure"]}" errors="{tagged["error"]}"'
    with replacing(path) as file:
        file.write(f'<?xml version="1.0" encoding="UTF-8"?>\n<testsuites {head}>\n'.encode())
        file.write(f'<testsuite name={quoteattr(suite)} {head} skipped="{tagged["skipped"]}">\n'.encode())
        for item, result in results.read(plan.in_order()):
            step = graph.steps.get(item.place)
            case = _case(suite, item, step.name if step else None, result, plan.repeat > 1)
            file.write(tostring(case, "unicode").encode() + b"\n")
        file.write(b"</testsuite>\n</testsuites>\n")


def summary(plan: BatchPlan, results: ResultsFile, runner: BatchRunner, seconds: float) -> dict[str, Any]:
    # A job that errored or was cancelled says nothing about its line.
    graded = runner.complete and not (runner.counts["errored"] or runner.counts["cancelled"])
    passed = (results.outcome_of(item.job_id) == "succeeded" for item in plan.in_order())
    return {
        "batch": runner.batch.id,
        "name": runner.batch.name,
        "complete": runner.complete,
        "reason": None if runner.complete else runner.batch.reason,
        "lines": plan.lines,
        "repeat": plan.repeat,
        "total": plan.total,
        "counts": {state: runner.counts[state] for state in sorted(FINAL_STATES)},
        "undelivered": runner.undelivered,
        "skipped": runner.skipped,
        "reused": runner.reused,
        "pass_at": pass_rates(passed, plan.repeat) if graded else None,
        "seconds": round(seconds, 3),
    }


def pass_rates(passed: Iterable[bool], repeat: int) -> dict[str, float]:
    """By k, the chance that at least one of k runs of a line succeeds, as a mean over the lines.

    This is the unbiased estimator of Chen et al. 2021, "Evaluating Large Language Models Trained on Code".
    """
    runs, lines = iter(passed), 0
    sums = {k: 0.0 for k in sorted({1, 10, 100, repeat}) if k <= repeat}
    while line := list(itertools.islice(runs, repeat)):
        lines += 1
        for k in sums:
            sums[k] += 1 - math.comb(repeat - sum(line), k) / math.comb(repeat, k)
    return {str(k): round(total / lines, 6) for k, total in sums.items()}

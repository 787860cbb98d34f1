"""A batch's scores, from its results file and for a terminal."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from sandfleet import Scores, ScoreStats
from sandfleet.models.results import Score
from sandfleet.models.scores import Scoreboard

from .plan import PlannedRun
from .results import ResultsFile, undelivered

_GROUPS_SHOWN = 40


def _by_state(result: Mapping[str, Any]) -> Score | None:
    """A job that errored or was cancelled says nothing about its line."""
    if result["state"] in ("errored", "cancelled"):
        return None
    return float(result["state"] == "succeeded" and not undelivered(result))


def read_scores(
    results: ResultsFile, items: Iterable[PlannedRun], repeat: int, group_by: Sequence[str]
) -> Scores | None:
    """Of the graded jobs. If there are none, `group_by` takes a success for 1 and a failure for 0."""
    graded, plain = Scoreboard(repeat, group_by), Scoreboard(repeat, group_by)
    for _, line in itertools.groupby(results.read(items), lambda each: each[0].place):
        labels, scores, states = {}, [], []
        for result in filter(None, (result for _, result in line)):
            labels = result["labels"]
            states.append(_by_state(result))
            if result.get("grade"):
                scores.append(result["score"])
        if scores:
            graded.add_line(labels, scores)
        elif states and group_by:
            plain.add_line(labels, states)
    return graded.scores() or plain.scores()


def _in_words(stats: ScoreStats) -> str:
    if stats.mean is None:
        return f"none; {stats.nulls:,} null"
    text = f"{stats.mean:.4g}" + ("" if stats.stderr is None else f" ± {stats.stderr:.2g}")
    text += f" of {stats.scored:,}, " + "".join(f"pass@{k} {rate:.1%}, " for k, rate in stats.pass_at.items())
    text += f"{stats.nulls:,} null"
    return text + f" ({stats.mean_if_nulls_are_zero:.4g} if those count as 0)" * bool(stats.nulls)


def score_lines(scores: Scores, which: str) -> Iterator[str]:
    """`which` follows each score's name, to say which tries these are."""
    for name, stats in scores.overall.items():
        yield f"{name}{which}: {_in_words(stats)}"
    for label, groups in scores.by.items():
        for value, named in itertools.islice(groups.items(), _GROUPS_SHOWN):
            for name, stats in named.items():
                yield f"  {label}={value} {name}: {_in_words(stats)}"
        if (more := len(groups) - _GROUPS_SHOWN) > 0:
            yield f"  and {more:,} more values of {label}, which --summary has"

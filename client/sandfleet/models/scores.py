"""The statistics of a batch's scores. The command line and the server compute them alike."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction

from pydantic import Field

from .results import ResponseModel, Score

PLAIN = "score"  # the name of a score that is one number


class ScoreStats(ResponseModel):
    mean: float | None = Field(description="Of the scores that are not null")
    stderr: float | None = Field(description="Its standard error. The runs of one line are one cluster")
    scored: int
    nulls: int
    mean_if_nulls_are_zero: float
    pass_at: dict[str, float] = Field(
        description="By k, the chance that one of k runs of a line scores at least 1. "
        "A line with fewer than k scores is left out"
    )


class Scores(ResponseModel):
    overall: dict[str, ScoreStats] = Field(description="By a score's name, which is `score` for a number")
    by: dict[str, dict[str, dict[str, ScoreStats]]] = Field(
        description="The same by label and value. Jobs that lack the label are under the empty value"
    )


class BatchScores(ResponseModel):
    jobs: int = Field(description="The ended jobs that were counted")
    partial: bool = Field(description="Some of the batch's jobs are archived or removed, and not counted")
    first: Scores | None = Field(description="Of each item's first try. Null if no job has a grader")
    reruns: int
    latest: Scores | None = Field(description="Of each item's latest try, if there were reruns")


def by_name(score: Score | None) -> Mapping[str, float]:
    return {} if score is None else score if isinstance(score, dict) else {PLAIN: score}


def passes(score: Score | None) -> bool:
    return score is not None and all(value >= 1 for value in by_name(score).values())


class PassRates:
    """The unbiased estimator of Chen et al. 2021, "Evaluating Large Language Models Trained on Code"."""

    def __init__(self, repeat: int) -> None:
        self._sums = {k: 0.0 for k in sorted({1, 10, 100, repeat}) if k <= repeat}
        self._lines: Counter[int] = Counter()

    def add(self, runs: int, passed: int) -> None:
        for k in self._sums:
            if k <= runs:
                self._lines[k] += 1
                self._sums[k] += 1 - math.comb(runs - passed, k) / math.comb(runs, k)

    def rates(self) -> dict[str, float]:
        return {str(k): round(total / self._lines[k], 6) for k, total in self._sums.items() if self._lines[k]}


class _Sums:
    """Of one name's scores. They are exact, since a variance is the difference of two of them."""

    def __init__(self, repeat: int) -> None:
        self._lines = self._count = self._counts_squared = 0
        self._total = self._squares = self._totals_squared = self._weighted = Fraction()
        self._passes = PassRates(repeat)

    def add_line(self, scores: Sequence[float]) -> None:
        count, total = len(scores), sum(map(Fraction, scores))
        self._lines += 1
        self._count += count
        self._counts_squared += count**2
        self._total += total
        self._squares += sum(Fraction(score) ** 2 for score in scores)
        self._totals_squared += total**2
        self._weighted += count * total
        self._passes.add(count, sum(score >= 1 for score in scores))

    def stats(self, runs: int) -> ScoreStats:
        return ScoreStats(
            mean=float(self._total / self._count) if self._count else None,
            stderr=self._stderr() if self._count > 1 else None,
            scored=self._count,
            nulls=runs - self._count,
            mean_if_nulls_are_zero=float(self._total / runs),
            pass_at=self._passes.rates(),
        )

    def _stderr(self) -> float:
        """Runs of one line are alike, so taking them as independent would promise too much."""
        count, mean = self._count, self._total / self._count
        if self._lines == 1:
            return math.sqrt((self._squares - count * mean**2) / (count - 1) / count)
        residuals = self._totals_squared - 2 * mean * self._weighted + mean**2 * self._counts_squared
        return math.sqrt(residuals * self._lines / (self._lines - 1)) / count


class _Group:
    def __init__(self, repeat: int) -> None:
        self._repeat, self._runs = repeat, 0
        self.sums: dict[str, _Sums] = defaultdict(lambda: _Sums(repeat))

    def add_line(self, runs: int, scores: Mapping[str, Sequence[float]]) -> None:
        self._runs += runs
        for name, values in scores.items():
            self.sums[name].add_line(values)

    def stats(self) -> dict[str, ScoreStats]:
        named = self.sums or {PLAIN: _Sums(self._repeat)}
        return {name: named[name].stats(self._runs) for name in sorted(named)}


class Scoreboard:
    """It keeps sums, so its size follows the groups and the names, and not the jobs."""

    def __init__(self, repeat: int, group_by: Sequence[str]) -> None:
        self._overall = _Group(repeat)
        self._by: dict[str, dict[str, _Group]] = {
            label: defaultdict(lambda: _Group(repeat)) for label in group_by
        }
        self.lines = self.rows = 0

    def add_line(self, labels: Mapping[str, str], runs: Sequence[Score | None]) -> None:
        """A run whose score lacks a name counts as a null for that name."""
        scores = defaultdict(list)
        for run in runs:
            for name, value in by_name(run).items():
                scores[name].append(value)
        self.lines += 1
        for group in (self._overall, *(groups[labels.get(label, "")] for label, groups in self._by.items())):
            self.rows += len(scores.keys() - group.sums.keys())
            group.add_line(len(runs), scores)

    def scores(self) -> Scores | None:
        if not self.lines:
            return None
        by = {
            label: {value: groups[value].stats() for value in sorted(groups)}
            for label, groups in self._by.items()
        }
        return Scores(overall=self._overall.stats(), by=by)

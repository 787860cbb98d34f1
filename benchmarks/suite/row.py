"""What a row of the table reports, and how its two sides take turns."""

import statistics
import time
from dataclasses import dataclass, field


class Skipped(Exception):
    """A row lacks the option that this names."""


@dataclass
class Figure:
    """A value against a baseline of the same run and unit. A target bounds their ratio."""

    what: str
    value: float
    against: str
    baseline: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None
    absolute: bool = False  # the target bounds the value itself

    @property
    def ratio(self):
        return self.value / self.baseline

    @property
    def has_target(self):
        return bool(self.at_most or self.at_least)

    @property
    def strain(self):
        """1 is just on target, and less is better."""
        judged = self.value if self.absolute else self.ratio
        return judged / self.at_most if self.at_most else self.at_least / judged


@dataclass
class Row:
    figures: list[Figure] = field(default_factory=list)
    facts: dict[str, float] = field(default_factory=dict)  # what explains them, with the unit in the name


def timed(call):
    """Milliseconds."""
    began = time.perf_counter()
    call()
    return (time.perf_counter() - began) * 1000


def take_turns(rounds, *sides):
    """The median of what each side returns. A first round warms them up, and is not counted."""
    samples = [[side() for side in sides] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*samples[1:], strict=True)]

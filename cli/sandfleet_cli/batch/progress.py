"""Show how far a batch is: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from ..console.output import notice, plain
from .steps import StepTracker

_LINE_EVERY = 15.0
_RATE_OVER = 60  # samples, one a second


def in_words(counts: Mapping[str, int]) -> str:
    order = (
        "succeeded",
        "failed",
        "timed_out",
        "cancelled",
        "errored",
        "skipped",
        "running",
        "queued",
        "held",
    )
    return ", ".join(f"{counts[state]:,} {state.replace('_', ' ')}" for state in order if counts.get(state))


class RateEstimate:
    """The rate of the last minute, and the time left at that rate."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque(maxlen=_RATE_OVER)

    def describe(self, now: float, done: int, left: int) -> str:
        if not self._samples or now - self._samples[-1][0] >= 1:
            self._samples.append((now, done))
        then, before = self._samples[0]
        if done <= before or now - then < 1:
            return ""
        rate = (done - before) / (now - then)
        speed = f"{rate:,.1f}/s" if rate >= 1 else f"{rate * 60:.1f}/min"
        return f"{speed}, {timedelta(seconds=round(left / rate))} left"


def can_redraw() -> bool:
    return sys.stderr.isatty() and Console(stderr=True).is_interactive


class _BarBelowRows(Progress):
    rows: Sequence[str] = ()

    def get_renderables(self) -> Iterable[RenderableType]:
        yield from (Text(plain(row), no_wrap=True, overflow="ellipsis") for row in self.rows)
        yield from super().get_renderables()


class ProgressDisplay:
    def __init__(self, total: int, steps: StepTracker) -> None:
        self._steps = steps
        self._total, self._rate, self._printed_at = total, RateEstimate(), time.monotonic()
        self._bar = _BarBelowRows(
            BarColumn(bar_width=24),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            transient=True,
            disable=not can_redraw(),
        )
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> "ProgressDisplay":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, ended: Mapping[str, int], reused: int, on_server: Mapping[str, int]) -> None:
        now, done = time.monotonic(), sum(ended.values())
        live = {state: on_server.get(state, 0) for state in ("running", "held")}
        rate = self._rate.describe(now, done - reused, self._total - done)
        text = "  ".join(filter(None, [f"{done:,}/{self._total:,}", in_words({**ended, **live}), rate]))
        if not self._bar.disable:
            self._bar.rows = list(self._steps.rows(max(self._bar.console.height - 2, 1)))
        self._bar.update(self._task, completed=done, description=text)
        if self._bar.disable and now - self._printed_at >= _LINE_EVERY:
            notice(text)
            self._printed_at = now

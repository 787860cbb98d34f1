"""What each step of a pipeline is doing, in words."""

import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from rich.text import Text

from sandfleet import JobStatus, NotFound

from ..console.follow import score_text
from ..console.output import notice
from .graph import JobGraph

_POLL_EVERY, _POLLED_AT_ONCE = 1.0, 10
_PARENTS_SHOWN, _TAIL_LINES, _TAILS_SHOWN = 3, 20, 10


@dataclass
class _OpenStep:
    title: str
    job_id: str
    awaited: dict[int, str]  # the titles of its parents that have not ended
    state: str = "queued"
    waiting: str | None = None
    children: list[int] = field(default_factory=list)
    logged: str = ""

    def __str__(self) -> str:
        if self.awaited:
            more = len(self.awaited) - _PARENTS_SHOWN
            names = ", ".join(islice(self.awaited.values(), _PARENTS_SHOWN))
            return f"{self.title}: waits for {names}" + (f" and {more:,} more" if more > 0 else "")
        return f"{self.title}: {self.state}" + (f" ({self.waiting})" if self.waiting else "")


def _ending(result: dict[str, Any]) -> str:
    words = "skipped" if result.get("skipped") else result["state"].replace("_", " ")
    if ran := result["timings"].get("run"):
        words += f" in {ran / 1000:,.1f} s"
    if result.get("score") is not None:
        words += f", score {score_text(result['score'])}"
    why = result["reason"] or (result["exit_code"] and f"exit code {result['exit_code']}")
    if result["state"] == "succeeded":
        why = "; ".join(result.get("undelivered", ()))
    return f"{words} ({why})" if why else str(words)


def _tail(output: str) -> list[str]:
    lines = Text.from_ansi("\n".join(output.replace("\r\n", "\n").rstrip().split("\n")[-_TAIL_LINES:]))
    return lines.plain.expandtabs().splitlines()


class StepTracker:
    """A step's end is printed once. Its other states are lines too, unless a terminal redraws them."""

    def __init__(self, graph: JobGraph, status_of: Callable[[str], JobStatus], *, redrawn: bool) -> None:
        self._graph, self._status_of, self._redrawn = graph, status_of, redrawn
        self._open: dict[int, _OpenStep] = {}
        self._to_poll: deque[int] = deque()  # those that no longer wait for another step
        self._polled_at = 0.0
        self._tails_left = _TAILS_SHOWN

    def follows(self, place: int) -> bool:
        return place in self._graph.steps

    def submitted(self, place: int, job_id: str) -> None:
        parents = [parent for parent in self._graph.parents_of(place) if parent in self._open]
        awaited = {parent: self._open[parent].title for parent in parents}
        step = self._open[place] = _OpenStep(self._graph.steps[place].title, job_id, awaited)
        for parent in parents:
            self._open[parent].children.append(place)
        if not parents:
            self._to_poll.append(place)
        self._log(step)

    def ended(self, place: int, result: dict[str, Any], *, reused: bool) -> None:
        title = self._graph.steps[place].title
        notice(f"{title}: {_ending(result)}" + ", in an earlier run" * reused)
        if result["state"] in ("failed", "timed_out", "errored"):
            if self._tails_left > 0:
                for line in (*_tail(result["stdout"]), *_tail(result["stderr"])):
                    notice(f"{title} | {line}")
            self._tails_left -= 1
            notice(f"{title}: for all its output, run `sandfleet logs {result['id']}`")
        for child in step.children if (step := self._open.pop(place, None)) else ():
            if waiter := self._open.get(child):
                del waiter.awaited[place]
                if not waiter.awaited:
                    self._to_poll.appendleft(child)

    def poll(self) -> None:
        """Ask about a few steps in turn, so that a wide pipeline costs no more requests than a narrow one."""
        if time.monotonic() - self._polled_at < _POLL_EVERY:
            return
        self._to_poll = deque(place for place in self._to_poll if place in self._open)
        for _ in range(min(len(self._to_poll), _POLLED_AT_ONCE)):
            step = self._open[self._to_poll[0]]
            self._to_poll.rotate(-1)
            with suppress(NotFound):  # the runner reports that
                if not (status := self._status_of(step.job_id)).done:
                    step.state, step.waiting = status.state, status.waiting
                    self._log(step)
        self._polled_at = time.monotonic()

    def _log(self, step: _OpenStep) -> None:
        gist = re.sub(r"\d+", "", str(step))  # a countdown is no change
        if gist != step.logged and not self._redrawn:
            notice(str(step))
        step.logged = gist

    def rows(self, most: int) -> Iterator[str]:
        """The steps that have not ended. If they do not all fit, the running ones come first."""
        steps = list(self._open.values())
        if len(steps) <= most:
            yield from map(str, steps)
            return
        yield from map(str, sorted(steps, key=lambda step: step.state != "running")[: most - 1])
        yield f"and {len(steps) - most + 1:,} more"

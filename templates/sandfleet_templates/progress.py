"""Progress lines of a build: a heartbeat during long steps, and a count of packages."""

import contextvars
import math
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from sandfleet_templates.models import Progress

_VERBS = {"Get:": "Downloading", "Unpacking ": "Unpacking", "Setting up ": "Setting up"}
_STEPS = {
    "I: extracting archives...": "Extracting packages",
    "I: creating tarball...": "Collecting the files",
}


def silent(line: str) -> None:
    """The `Progress` of a caller that wants none."""


class _Heartbeat:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._last = ("", time.monotonic())

    def __call__(self, line: str) -> None:
        self._last = (line, time.monotonic())
        self._progress(line)

    def beat(self, done: threading.Event, seconds: float) -> None:
        while not done.wait(seconds):
            line, since = self._last
            if line and (age := time.monotonic() - since) >= seconds:
                self._progress(f"{line} ({age:.0f} s)")


@contextmanager
def heartbeat(progress: Progress, seconds: float = 5) -> Iterator[Progress]:
    """Pass lines on to `progress`, and repeat the last one with its age while no other comes."""
    if isinstance(progress, _Heartbeat):  # a build inside a build
        yield progress
        return
    report, done = _Heartbeat(progress), threading.Event()
    context = contextvars.copy_context()  # `progress` may log, with the caller's job bound
    thread = threading.Thread(target=context.run, args=[report.beat, done, seconds], daemon=True)
    thread.start()
    try:
        yield report
    finally:
        done.set()
        thread.join()


class PackageCounter:
    """Turns the output of apt and dpkg into lines that count packages, at most one in 3 s for a step."""

    def __init__(self, progress: Progress, total: int = 0) -> None:
        self._progress = progress
        self._total = total
        self._counts: Counter[str] = Counter()
        self._shown: dict[str, float] = {}

    def feed(self, line: str) -> None:
        if planned := re.search(r"(\d+) newly installed", line):
            self._total += int(planned[1])
        elif step := _STEPS.get(line):
            self._progress(step)
        elif self._total and (counted := re.match(r"Get:|Unpacking |Setting up ", line)):
            self._count(_VERBS[counted[0]])

    def _count(self, verb: str) -> None:
        self._counts[verb] += 1
        count, now = self._counts[verb], time.monotonic()
        if count == self._total or (count < self._total and now - self._shown.get(verb, -math.inf) >= 3):
            self._shown[verb] = now
            self._progress(f"{verb} packages: {count} of {self._total}")

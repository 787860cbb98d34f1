"""Keeps the progress lines of a build coming."""

import contextvars
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sandfleet_templates.parts import Progress


def silent(line: str) -> None:
    """The `Progress` of a caller that wants none."""


@contextmanager
def heartbeat(progress: Progress, seconds: float = 10) -> Iterator[Progress]:
    """Pass lines on to `progress`, and repeat the last one with its age while no other comes."""
    last = ("", time.monotonic())
    done = threading.Event()

    def report(line: str) -> None:
        nonlocal last
        last = (line, time.monotonic())
        progress(line)

    def beat() -> None:
        while not done.wait(seconds):
            line, since = last
            age = time.monotonic() - since
            # A nested build has a heartbeat of its own, whose repeats are not repeated.
            if line and age >= seconds and not line.endswith(" s)"):
                progress(f"{line} ({age:.0f} s)")

    thread = threading.Thread(target=contextvars.copy_context().run, args=[beat], daemon=True)
    thread.start()
    try:
        yield report
    finally:
        done.set()
        thread.join()

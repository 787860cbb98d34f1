"""The CPU time that threads spend for a task. They compete with its event loop for the interpreter."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

# It is called in the thread, with seconds.
report: ContextVar[Callable[[float], None]] = ContextVar("report", default=lambda _: None)


def measured(work: Callable[[], T]) -> Callable[[], T]:
    """Call this in the task, and run what it returns in a thread."""
    spent = report.get()

    def run() -> T:
        began = time.thread_time()
        try:
            return work()
        finally:
            spent(time.thread_time() - began)

    return run

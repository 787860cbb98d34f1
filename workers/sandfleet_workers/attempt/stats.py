"""What an attempt measures about itself, for its result and for the fleet's metrics."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sandfleet_store.histograms import observe

from ..pool.warm_pool import StartMethod
from ..vm.process.usage import VmUsage
from .spans import phase_span


@dataclass
class AttemptStats:
    vmm: str
    accel: str
    seconds: dict[str, float]  # by phase
    start: StartMethod | None = None
    usage: VmUsage | None = None  # once a VM has ended
    network: dict[str, Any] | None = None

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            with phase_span(name):
                yield
        finally:
            self.seconds[name] = time.monotonic() - began

    def result_fields(self) -> dict[str, Any]:
        timings = {phase: round(seconds * 1000, 1) for phase, seconds in self.seconds.items()}
        start = {"start": self.start} if self.start else {}
        usage = {"usage": vars(self.usage), "network": self.network} if self.usage else {}
        return {"vmm": self.vmm, "accel": self.accel, **start, **usage, "timings": timings}

    def metrics(self, priority: int) -> dict[str, int]:
        counts = observe("wait", priority, self.seconds["queued"])
        for phase, seconds in self.seconds.items():
            counts |= observe("phase", phase, seconds)
        return counts | ({f"starts|{self.start}": 1} if self.start else {})

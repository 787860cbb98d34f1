"""Tells a worker that is saving its VMs from one that cannot, for which `down` must not wait."""

import time
from contextlib import suppress
from pathlib import Path

from sandfleet.models.spec.units import MIB
from sandfleet_workers.vm.process.usage import traffic

from . import layout

_IDLE_FOR = 30.0
_FULL_FOR = 10.0


class StallDetector:
    def __init__(self, worker: int, home: Path, deadline_scale: float) -> None:
        self._worker, self._home, self._scale = worker, home, deadline_scale
        self._left = self._bytes = 0
        self._busy_at = time.monotonic()
        self._full_at: float | None = None

    def has_stalled(self, left: int) -> bool:
        """`left` VMs remain to be saved. On a full disk the worker is busy, but only with retries."""
        now, moved = time.monotonic(), self._bytes
        with suppress(OSError):
            moved = sum(traffic(self._worker))
        if left != self._left:
            self._left, self._busy_at, self._full_at = left, now, None
        if moved > self._bytes + MIB:
            self._bytes, self._busy_at = moved, now
        if self._full_at is None and layout.is_full(self._home):
            self._full_at = now
        full = self._full_at is not None and now - self._full_at > _FULL_FOR * self._scale
        return full or now - self._busy_at > _IDLE_FOR * self._scale

"""The Prometheus metrics of a worker's chunk cache. Any thread may count."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_PREFIX = "sandfleet_chunk_cache"
_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 300)


class CacheMetrics:
    def __init__(self, size: Callable[[], float], limit: Callable[[], float]) -> None:
        self.registry = registry = CollectorRegistry()
        self._stalled_since: dict[object, float] = {}  # the oldest first
        self.hits, self.misses, self.fetched_bytes, self.damaged = (
            Counter(f"{_PREFIX}_{name}", about, registry=registry)
            for name, about in (
                ("hits", "Reads of a chunk that was on this host"),
                ("misses", "Reads of a chunk that had to come from the object store"),
                ("fetched_bytes", "Chunks fetched, with those fetched ahead, once decompressed"),
                ("damaged", "Fetches that found stored data missing or damaged"),
            )
        )
        about = "How long guests' reads waited for the object store"
        self._stalls = Histogram(f"{_PREFIX}_stall_seconds", about, registry=registry, buckets=_BUCKETS)
        for name, about, read in (
            ("bytes", "Disk space that it takes", size),
            ("limit_bytes", "The most that it keeps of files which no VM uses", limit),
            ("oldest_stall_seconds", "How long the oldest waiting read has waited", self._oldest_stall),
        ):
            Gauge(f"{_PREFIX}_{name}", about, registry=registry).set_function(read)

    def count_reads(self, chunks: int, missing: int) -> None:
        self.hits.inc(chunks - missing)
        if missing:
            self.misses.inc(missing)

    @contextmanager
    def stalled(self) -> Iterator[None]:
        """Around a guest's wait, on the event loop."""
        self._stalled_since[read := object()] = time.monotonic()
        try:
            yield
        finally:
            self._stalls.observe(time.monotonic() - self._stalled_since.pop(read))

    def _oldest_stall(self) -> float:
        return next((time.monotonic() - since for since in self._stalled_since.values()), 0.0)

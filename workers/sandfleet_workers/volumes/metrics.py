"""Saves that fail leave no trace in the ledger, so each worker counts its own."""

from prometheus_client import CollectorRegistry, Counter

REGISTRY = CollectorRegistry()
_FAILURES = Counter(
    "sandfleet_volume_save_failures",
    "Volumes that this worker did not save",
    ["mode", "cause"],
    registry=REGISTRY,
)
_SERIES = {
    (mode, by_guest): _FAILURES.labels(mode, "guest" if by_guest else "fleet")
    for mode in ("exclusive", "cache")
    for by_guest in (True, False)
}


def count_failed_save(mode: str, *, by_guest: bool) -> None:
    """`by_guest` is for what a tenant can cause, such as changes that are too large."""
    _SERIES[mode, by_guest].inc()

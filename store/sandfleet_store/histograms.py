"""Histograms kept as counters in the ledger, so that any one server can report for the whole fleet."""

import bisect

BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600)


def observe(name: str, label: object, seconds: float) -> dict[str, int]:
    """The increments for one observation: its bucket, and the sum in milliseconds."""
    return {
        f"{name}|{label}|{bisect.bisect_left(BOUNDS, seconds)}": 1,
        f"{name}|{label}|sum": round(seconds * 1000),
    }


def histograms(counts: dict[str, int], name: str) -> dict[str, tuple[list[tuple[str, float]], float]]:
    """By label: the cumulative buckets, and the sum in seconds."""
    found = {}
    for label in sorted({field.split("|")[1] for field in counts if field.startswith(f"{name}|")}):
        total, buckets = 0.0, []
        for index, bound in enumerate([*(str(float(bound)) for bound in BOUNDS), "+Inf"]):
            total += counts.get(f"{name}|{label}|{index}", 0)
            buckets.append((bound, total))
        found[label] = buckets, counts.get(f"{name}|{label}|sum", 0) / 1000
    return found

"""`python -m benchmarks.storage`. docs/reference/performance.md has each figure's method."""

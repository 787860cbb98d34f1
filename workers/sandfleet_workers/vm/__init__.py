"""MicroVMs: drivers, base snapshots, and the machines cloned from them."""

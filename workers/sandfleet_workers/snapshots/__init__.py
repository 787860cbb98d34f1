"""Snapshots: their capture, their manifest, their way to and from the object store, and resuming them."""

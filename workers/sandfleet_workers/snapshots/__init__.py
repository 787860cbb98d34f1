"""Snapshots on their way to and from the object store."""

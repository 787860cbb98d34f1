"""Snapshots on their way to and from the object store."""

from sandfleet_workers.snapshots.store import Catalog, SnapshotStore, StoredSnapshot
from sandfleet_workers.vm import SnapshotDamaged

__all__ = ["Catalog", "SnapshotDamaged", "SnapshotStore", "StoredSnapshot"]

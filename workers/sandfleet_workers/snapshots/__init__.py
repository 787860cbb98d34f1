"""Snapshots on their way to and from the object store."""

from sandfleet_workers.snapshots.store import Catalog, Shelf, Stored
from sandfleet_workers.vm import Damaged

__all__ = ["Catalog", "Damaged", "Shelf", "Stored"]

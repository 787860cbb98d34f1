"""Bulk bytes: one asynchronous interface over a local folder or an S3 bucket."""

from sandfleet_store.objects.backend import Addressing, Corrupt, ObjectInfo
from sandfleet_store.objects.store import ObjectStore
from sandfleet_store.objects.url import open_store, store_endpoints

__all__ = ["Addressing", "Corrupt", "ObjectInfo", "ObjectStore", "open_store", "store_endpoints"]

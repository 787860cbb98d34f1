"""Shared state: the Redis ledger, the object store and the settings. Private: programs import `sandfleet`."""

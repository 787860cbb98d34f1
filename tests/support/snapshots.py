"""Snapshots without a ledger."""

import secrets

from sandfleet_store.keys import Keyring


class Catalog:
    """Keeps in a dict what the fleet keeps in Redis."""

    def __init__(self):
        self.keys = {}
        self.sizes = {}
        self.shared = set()

    async def find(self, sha256):
        return self.keys.get(sha256)

    async def begin(self, sha256):
        return f"parts/{sha256}-{secrets.token_hex(4)}"

    async def complete(self, sha256, key, size, *, shared):
        self.keys[sha256], self.sizes[sha256] = key, size
        if shared:
            self.shared.add(sha256)


async def keyring():
    return Keyring((bytes(32),))

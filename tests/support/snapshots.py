"""Snapshots without a ledger."""

import contextlib
import secrets

from sandfleet_store.secrets.keys import Keyring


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

    async def complete(self, sha256, key, size, *, shared, generation):
        self.keys[sha256], self.sizes[sha256] = key, size
        if shared:
            self.shared.add(sha256)
        return True


async def keyring():
    return Keyring((bytes(32),))


@contextlib.asynccontextmanager
async def captured(machine, host_state=bytes, *, keep_running=True):
    snapshot = await machine.capture(host_state, keep_running=keep_running)
    try:
        yield snapshot
    finally:
        snapshot.release()

"""Snapshots without a ledger."""

import contextlib
import functools
import secrets

from sandfleet_store.secrets.keys import Keyring
from sandfleet_workers.snapshots.snapshotter import Snapshotter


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


@functools.cache
def snapshotter(machines):
    return Snapshotter(machines)


def recorder(machines, machine):
    return snapshotter(machines).recorder(machine)


@contextlib.asynccontextmanager
async def captured(machines, machine, host_state=bytes, *, keep_running=True):
    snapshot = await recorder(machines, machine).capture(host_state, keep_running=keep_running)
    try:
        yield snapshot
    finally:
        snapshot.release()

"""Snapshots and parts without a fleet."""

import contextlib
import functools
import json
from unittest.mock import patch

from sandfleet_store.chunks.names import Namespace
from sandfleet_store.chunks.store import ChunkStore
from sandfleet_store.ledger import Ledger
from sandfleet_store.runtime import redis_url
from sandfleet_store.secrets.keys import Keyring
from sandfleet_workers.parts.store import PartStore
from sandfleet_workers.snapshots.snapshotter import Snapshotter
from sandfleet_workers.snapshots.store import SnapshotStore

TENANT = "default"


def fake_ledger():
    from tests.support.ledger_fake import FakeRedisServer  # the test host lacks fakeredis

    server = FakeRedisServer()
    with patch.object(redis_url, "connect", server.connect):
        return Ledger(server.url)


def fake_catalog():
    return fake_ledger().parts


async def keyring():
    return Keyring((bytes(32),))


def part_store(cache, store, catalog, keyring=keyring, *, cache_size=4096, **options):
    cache.limit(cache_size << 20)
    return PartStore(cache, ChunkStore(store, catalog, keyring, 600, cache.space.make_room), **options)


def snapshot_store(*arguments, **options):
    return SnapshotStore(part_store(*arguments, **options))


async def record_of(catalog, part, keyring=keyring, tenant=TENANT):
    return await catalog.find(Namespace(await keyring(), "" if part.shared else tenant).part(part.sha256))


async def stored_size(catalog, part):
    """With all the packs of its tenant's that it needs."""
    name = f"sf:part:{(await record_of(catalog, part)).name}"
    size, packs = await catalog._call("HMGET", name, "size", "packs")
    found = [
        await catalog._call("HMGET", f"sf:part:{pack}", "size", "shared")
        for pack in json.loads(packs or "[]")
    ]
    return int(size) + sum(int(size) for size, shared in found if not shared)


@functools.cache
def snapshotter(machines):
    return Snapshotter(machines)


def recorder(machines, machine):
    return snapshotter(machines).recorder(machine, TENANT)


@contextlib.asynccontextmanager
async def captured(machines, machine, host_state=bytes, *, keep_running=True):
    snapshot = await recorder(machines, machine).capture(host_state, keep_running=keep_running)
    try:
        yield snapshot
    finally:
        snapshot.release()

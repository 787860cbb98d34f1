"""What the tests of backups share."""

from contextlib import asynccontextmanager

from sandfleet_store.backends import open_backends
from sandfleet_store.backup import file, restore
from sandfleet_store.ledger import Ledger
from sandfleet_store.objects import open_store
from sandfleet_store.runtime.settings import Settings
from sandfleet_store.verify.fleet import Verifier

KEY = "k" * 64


def contents(client):
    """Every key of a ledger, with its value and its expiry."""
    read = {
        b"string": client.get,
        b"hash": client.hgetall,
        b"set": client.smembers,
        b"list": lambda name: client.lrange(name, 0, -1),
        b"zset": lambda name: client.zrange(name, 0, -1, withscores=True),
    }
    return {name: (read[client.type(name)](name), client.pexpiretime(name)) for name in client.keys("sf:*")}


def database(server, number):
    return f"{server.url.removesuffix('/0')}/{number}"


def settings_for(url, folder, **more):
    given = {"redis_url": url, "store_url": f"file://{folder}", "fleet_key": KEY, "allow_lossy_redis": True}
    return Settings.load(**given | more)


@asynccontextmanager
async def restored(path, settings):
    """The backends after a restore of that backup."""
    store = open_store(settings.store_url)
    async with Ledger(settings.need("redis_url")) as ledger:
        with file.reading(path) as backup:
            await ledger.restores.was_interrupted()
            await restore.restore(backup, settings.need("fleet_key"), ledger, store)
    await store.close()
    async with open_backends(settings) as backends:
        yield backends


async def problems(backends, quick=False):
    """What `verify` finds: the states of the faults, by kind and name."""
    await (verifier := Verifier(backends, quick=quick)).run()
    return {(each.kind, each.name): {fault.state for fault in each.faults} for each in verifier.problems}


def flip(path, offset=-1):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)

"""Opens a fleet's ledger and object store without its servers: a deployed fleet's, or the embedded one's."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import TypeVar

from sandfleet import HostError, InvalidRequest, NotFound
from sandfleet.models.local import config
from sandfleet_store.backends import Backends, open_backends
from sandfleet_store.backup import restore
from sandfleet_store.backup.file import BackupReader
from sandfleet_store.ledger import Ledger
from sandfleet_store.ledger.requirements import check_durability, check_server
from sandfleet_store.objects import open_store
from sandfleet_store.runtime import log_setup
from sandfleet_store.runtime.settings import Settings

from ..console.output import notice
from ..embedded import control, layout

T = TypeVar("T")


def embedded_home() -> Path | None:
    """None if these are a server's settings."""
    settings = Settings.load()
    if settings.redis_url:
        return None
    if url := config.setting("url"):
        raise InvalidRequest(
            f"this works on Redis and the object store, and not through {url}; run it with a server's "
            "settings, or unset SANDFLEET_URL for the embedded fleet"
        )
    return settings.home


@contextmanager
def chosen_fleet(home: Path | None) -> Iterator[Settings]:
    if home and not layout.has_fleet(home):
        raise HostError(f"{home} has no embedded fleet; for a deployed one, this needs a server's settings")
    if home:
        with control.own_backends(home) as settings:
            yield settings
    else:
        yield Settings.load()


@asynccontextmanager
async def open_existing(settings: Settings) -> AsyncIterator[Backends]:
    """Unlike a server, it neither waits for Redis nor starts a ledger, which a restore would then refuse."""
    log_setup.configure("error", "text")
    async with Ledger(settings.need("redis_url")) as ledger:
        if not await ledger.exists():
            raise NotFound(f"Redis at {ledger.connection.name} holds no ledger; check SANDFLEET_REDIS_URL")
    async with open_backends(settings) as backends:
        yield backends


def on_fleet(settings: Settings, step: Callable[[Backends], Awaitable[T]]) -> T:
    async def run() -> T:
        async with open_existing(settings) as backends:
            return await step(backends)

    return asyncio.run(run())


async def restore_ledger(backup: BackupReader, empty_store: bool) -> restore.RestoreReport:
    """All that can refuse it comes before the first change."""
    settings = Settings.load()
    log_setup.configure("error", "text")
    old = settings.old_fleet_key
    fleet_key = backup.choose_key([settings.need("fleet_key"), *([old.get_secret_value()] if old else [])])
    async with AsyncExitStack() as stack:
        store = open_store(settings.need("store_url"), addressing=settings.s3_addressing)
        stack.push_async_callback(store.close)
        ledger = await stack.enter_async_context(Ledger(settings.need("redis_url")))
        await check_server(ledger.connection)
        await check_durability(ledger.connection, allow_lossy=settings.allow_lossy_redis)
        await ledger.connection.check_channels()
        await ledger.restores.was_interrupted()
        backup.check(fleet_key)
        if empty_store:
            await restore.check_store_empty(store)
        else:
            await restore.check_store(backup, store, _say_waiting)
        return await restore.restore(backup, fleet_key, ledger, store)


def _say_waiting(seconds: float) -> None:
    notice(f"waiting {seconds:.0f} s, to be sure that no server of this fleet still uses the object store")

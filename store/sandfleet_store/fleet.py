"""What a server or a worker opens first: the ledger, the object store and the fleet's key."""

import asyncio
import base64
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import structlog

from sandfleet._errors import HostError, Unavailable
from sandfleet._webhooks import SECRET_PREFIX

from .keys import Keyring, Keys
from .ledger import Ledger
from .ledger.connection import LoginRefused
from .ledger.requirements import check_durability
from .ledger.tenants import DEFAULT, Tenant
from .messages import Sender
from .objects import ObjectStore, open_store
from .patience import patiently
from .records import Records
from .settings import Settings
from .trail import Trail
from .vault import Vault

log = structlog.get_logger()

_CHECK_STORE_WITHIN = 10.0


@dataclass(frozen=True)
class Fleet:
    settings: Settings
    ledger: Ledger
    store: ObjectStore
    records: Records
    sender: Sender
    keys: Keys
    vault: Vault
    trail: Trail
    first_keyring: Keyring

    def derive(self, purpose: str) -> bytes:
        """A key that stays the same when the fleet key changes."""
        return self.first_keyring.derive(purpose, 0)

    async def rotate_key(self) -> int:
        """Return how many secrets were encrypted anew. After an interruption, run it again."""
        await self.keys.rotate()
        await self.ledger.audit.note(DEFAULT, "key.rotated", DEFAULT, "operator")
        return sum([await self.vault.reseal(tenant.name) for tenant in await self.ledger.tenants.all()])

    def webhook_key(self, tenant: Tenant) -> bytes:
        """Derived and not stored, so that a copy of Redis is not enough to sign a webhook."""
        return self.derive(f"webhook:{tenant.name}:{tenant.salt}")

    def webhook_secret(self, tenant: Tenant) -> str:
        return SECRET_PREFIX + base64.b64encode(self.webhook_key(tenant)).decode()


@asynccontextmanager
async def open_fleet(settings: Settings) -> AsyncIterator[Fleet]:
    """Waits for a Redis that is not up yet. Wrong settings and credentials raise."""
    url = settings.need("redis_url")
    fleet_key, old = settings.need("fleet_key"), settings.old_fleet_key
    async with AsyncExitStack() as stack:
        store = open_store(settings.need("store_url"), addressing=settings.s3_addressing)
        stack.push_async_callback(store.close)
        ledger = Ledger(url)
        stack.push_async_callback(ledger.close)
        sender = Sender(url)
        stack.callback(sender.close)
        keys = Keys(ledger.connection, fleet_key, old.get_secret_value() if old else None)
        keyring = await patiently("opening the ledger", lambda: _open_ledger(ledger, keys, settings))
        await _check_store(store, _CHECK_STORE_WITHIN * settings.deadline_scale)
        vault, trail = Vault(ledger.connection, keys), Trail(ledger, store)
        yield Fleet(settings, ledger, store, Records(ledger, store), sender, keys, vault, trail, keyring)


async def _check_store(store: ObjectStore, seconds: float) -> None:
    """A store that hangs must not keep a server from taking jobs, nor a worker from running them."""
    checking = asyncio.create_task(store.check())
    try:
        await asyncio.wait_for(asyncio.shield(checking), seconds)
    except (Unavailable, TimeoutError) as error:
        cause = str(error) or f"it did not answer in {seconds:g} s"
        log.warning("results will wait until the object store is back", cause=cause)
    finally:
        checking.cancel()


async def _open_ledger(ledger: Ledger, keys: Keys, settings: Settings) -> Keyring:
    try:
        await ledger.open()
    except LoginRefused as error:
        raise HostError(f"{error}; check SANDFLEET_REDIS_URL") from None
    await check_durability(ledger.connection, allow_lossy=settings.allow_lossy_redis)
    return await keys.load()

"""What a server or a worker opens first: the ledger, the object store and the fleet's key."""

import asyncio
import base64
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

import structlog

from sandfleet.errors import HostError, Unavailable
from sandfleet.models.http.webhooks import SECRET_PREFIX

from .audit.trail import AuditTrail
from .ledger import Ledger
from .ledger.accounts.tenants import Tenant
from .ledger.connection import LoginRefused
from .ledger.requirements import check_durability
from .objects import ObjectStore, open_store
from .records import Records
from .runtime.celery_tasks import TaskSender
from .runtime.retries import retry_while_unavailable
from .runtime.settings import Settings
from .secrets.exposure import SecretValues
from .secrets.keys import KeyStore
from .secrets.vault import Vault
from .usage.store import UsageStore

log = structlog.get_logger()

_CHECK_STORE_WITHIN = 10.0


@dataclass(frozen=True)
class Backends:
    settings: Settings
    ledger: Ledger
    store: ObjectStore
    records: Records
    sender: TaskSender
    keys: KeyStore
    vault: Vault
    trail: AuditTrail

    @property
    def usage(self) -> UsageStore:
        return UsageStore(self.ledger.meters, self.store)

    async def values(self, tenant: str, names: Sequence[str]) -> SecretValues:
        stored, salt = await self.vault.find(tenant, names), (await self.ledger.tenants.known(tenant)).salt
        return SecretValues(stored, await self.keys.load(), salt)

    async def webhook_keys(self, tenant: Tenant) -> list[bytes]:
        """The present one, then those that a rotation has yet to retire.

        They are derived and not stored, so that a copy of Redis is not enough to sign a webhook.
        """
        rotation, keyring, now = await self.keys.rotation(), await self.keys.load(), datetime.now(UTC)
        signing = [rotation.generation, *(each for each, ends in rotation.overlaps.items() if ends > now)]
        return [keyring.derive(f"webhook:{tenant.name}:{tenant.salt}", each) for each in signing]

    async def webhook_secret(self, tenant: Tenant) -> str:
        return SECRET_PREFIX + base64.b64encode((await self.webhook_keys(tenant))[0]).decode()


@asynccontextmanager
async def open_backends(settings: Settings) -> AsyncIterator[Backends]:
    """Waits for a Redis that is not up yet. Wrong settings and credentials raise."""
    url = settings.need("redis_url")
    fleet_key, old = settings.need("fleet_key"), settings.old_fleet_key
    async with AsyncExitStack() as stack:
        store = open_store(settings.need("store_url"), addressing=settings.s3_addressing)
        stack.push_async_callback(store.close)
        ledger = Ledger(url)
        stack.push_async_callback(ledger.close)
        sender = TaskSender(url)
        stack.callback(sender.close)
        keys = KeyStore(ledger.connection, fleet_key, old.get_secret_value() if old else None)
        await retry_while_unavailable("opening the ledger", lambda: _open_ledger(ledger, keys, settings))
        await _check_store(store, _CHECK_STORE_WITHIN * settings.deadline_scale)
        vault, trail = Vault(ledger.connection, keys), AuditTrail(ledger, store)
        yield Backends(settings, ledger, store, Records(ledger, store), sender, keys, vault, trail)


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


async def _open_ledger(ledger: Ledger, keys: KeyStore, settings: Settings) -> None:
    try:
        await ledger.open()
    except LoginRefused as error:
        raise HostError(f"{error}; check SANDFLEET_REDIS_URL") from None
    await check_durability(ledger.connection, allow_lossy=settings.allow_lossy_redis)
    await keys.load()

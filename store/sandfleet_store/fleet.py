"""What a server or a worker opens first: the ledger, the object store and the fleet's key."""

import asyncio
import base64
import hmac
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import structlog

from sandfleet._errors import HostError, Unavailable

from .ledger import Ledger
from .ledger.connection import LoginRefused
from .ledger.tenants import Tenant
from .messages import Sender
from .objects import ObjectStore, open_store
from .patience import patiently
from .records import Records
from .settings import Settings

log = structlog.get_logger()

_CHECK_STORE_WITHIN = 10.0


@dataclass(frozen=True)
class Fleet:
    settings: Settings
    ledger: Ledger
    store: ObjectStore
    records: Records
    sender: Sender

    def derive(self, purpose: str) -> bytes:
        return hmac.digest(self.settings.need("fleet_key").encode(), purpose.encode(), "sha256")

    def webhook_key(self, tenant: Tenant) -> bytes:
        """Derived and not stored, so that a copy of Redis is not enough to sign a webhook."""
        return self.derive(f"webhook:{tenant.name}:{tenant.salt}")

    def webhook_secret(self, tenant: Tenant) -> str:
        return "whsec_" + base64.b64encode(self.webhook_key(tenant)).decode()


@asynccontextmanager
async def open_fleet(settings: Settings) -> AsyncIterator[Fleet]:
    """Waits for a Redis that is not up yet. Wrong settings and credentials raise."""
    url = settings.need("redis_url")
    settings.need("fleet_key")
    async with AsyncExitStack() as stack:
        store = open_store(settings.need("store_url"), addressing=settings.s3_addressing)
        stack.push_async_callback(store.close)
        ledger = Ledger(url)
        stack.push_async_callback(ledger.close)
        sender = Sender(url)
        stack.callback(sender.close)
        fleet = Fleet(settings, ledger, store, Records(ledger, store), sender)
        await patiently("opening the ledger", lambda: _open_ledger(fleet))
        await _check_store(store, _CHECK_STORE_WITHIN * settings.deadline_scale)
        yield fleet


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


async def _open_ledger(fleet: Fleet) -> None:
    connection = fleet.ledger.connection
    try:
        await fleet.ledger.open()
    except LoginRefused as error:
        raise HostError(f"{error}; check SANDFLEET_REDIS_URL") from None
    fingerprint = fleet.derive("fingerprint").hex()[:16]
    if await connection.agree("fleet_key", fingerprint) != fingerprint:
        raise HostError(f"SANDFLEET_FLEET_KEY is not the key of the fleet that uses {connection.name}")
    for hazard in await connection.hazards():
        log.warning(hazard)

"""Finds the addresses of the fleet's own hosts and services, which guests must not reach."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

import structlog

from sandfleet.errors import HostError, SandfleetError, Unavailable
from sandfleet_store.ledger import Ledger
from sandfleet_store.objects import store_endpoints
from sandfleet_store.runtime import redis_url
from sandfleet_store.runtime.host_addresses import own_addresses
from sandfleet_store.runtime.settings import Settings

from .addresses import Address, may_dial, resolve, unwrapped
from .egress_policy import ProtectedAddresses
from .outbound import proxy_for

log = structlog.get_logger()

Place = tuple[str, int | None]
_FRESH = 10.0
_TIMEOUT = 3.0
_REDIS_PORT = 6379
_AMAZON = (".amazonaws.com", ".amazonaws.com.cn", ".api.aws")
_WEB_PORTS = {"http": 80, "https": 443}


def places_in(text: str) -> list[Place]:
    """The hosts and ports in an HTTP or Redis URL, or in `HOST[:PORT]`."""
    with suppress(ValueError):
        return [(str(ip_address(text)), None)]
    if text.startswith(("redis://", "rediss://", "unix://", "sentinel://")):
        servers = redis_url.servers(text)
        masters = servers if text.startswith("sentinel:") else []  # the master is usually beside a sentinel
        return [*servers, *((host, _REDIS_PORT) for host, _ in masters)]
    with suppress(ValueError):
        if (url := urlsplit(text if "://" in text else f"//{text}")).hostname:
            return [(url.hostname, url.port or _WEB_PORTS.get(url.scheme))]
    return []


async def fleet_hosts(ledger: Ledger) -> list[str]:
    """The workers, the servers' hosts, and the Redis servers that the settings do not name."""
    workers = [host.address for host in (await ledger.backlog.view()).hosts]
    return [*workers, *await ledger.servers.addresses(), *await ledger.connection.servers()]


class AddressDiscovery:
    """Where a lookup fails, its last result is used."""

    def __init__(self, settings: Settings, fleet_hosts: Callable[[], Awaitable[Iterable[str]]]) -> None:
        self._settings, self._fleet_hosts = settings, fleet_hosts
        self._listed: list[str] | None = None
        self._store: list[Place] | None = None
        self._known: dict[str, list[Address]] = {}
        self._protected, self._until = ProtectedAddresses(), 0.0
        self._lock = asyncio.Lock()

    async def protected(self) -> ProtectedAddresses:
        """Raises Unavailable until the fleet's hosts have been listed once."""
        async with self._lock:
            if time.monotonic() >= self._until:
                self._protected = await self._discover()
                self._until = time.monotonic() + _FRESH
        return self._protected

    async def _discover(self) -> ProtectedAddresses:
        try:
            async with asyncio.timeout(_TIMEOUT * self._settings.deadline_scale):
                self._listed = list(await self._fleet_hosts())
        except (SandfleetError, OSError) as error:
            log.warning("the fleet's hosts are not listed for the gateway", cause=str(error))
        if self._listed is None:
            raise Unavailable("the fleet's own addresses are not known just now; try again")
        fleet = [place for text in (*self._listed, *self._configured()) for place in places_in(text)]
        store = await self._store_places()
        names = list({host for host, _ in (*fleet, *store)})
        self._known = dict(zip(names, await asyncio.gather(*map(self._addresses, names)), strict=True))
        shared = {address for host, _ in store for address in self._known[host] if may_dial(address, ())}
        # Amazon's public addresses change with each lookup, and serve every bucket. Closing the few that we
        # saw would protect nothing, and would fail other downloads at random.
        rotating = {address for host, _ in store if host.endswith(_AMAZON) for address in self._known[host]}
        found = self._located(fleet) | {each for each in self._located(store) if each[0] not in shared}
        return ProtectedAddresses(
            own=await own_addresses(),
            hosts=frozenset(address for address, _ in found),
            services=frozenset((address, port) for address, port in found if port),
            shared=frozenset(shared - rotating),
        )

    def _configured(self) -> list[str]:
        settings = self._settings
        texts = [settings.listen, settings.worker_listen, settings.advertise]
        texts.append(settings.redis_url.get_secret_value() if settings.redis_url else None)
        with suppress(HostError):  # a guest that could talk to the proxy would get anywhere
            texts.append(proxy_for(settings, ""))
        return [text for text in texts if text]

    async def _store_places(self) -> list[Place]:
        if self._store is None:
            url, addressing = self._settings.store_url or "", self._settings.s3_addressing
            endpoints = await asyncio.to_thread(store_endpoints, url, addressing=addressing)
            self._store = [place for endpoint in endpoints for place in places_in(endpoint)]
        return self._store

    def _located(self, places: Sequence[Place]) -> set[tuple[Address, int | None]]:
        return {(address, port) for host, port in places for address in self._known[host]}

    async def _addresses(self, host: str) -> list[Address]:
        with suppress(ValueError):
            return [unwrapped(ip_address(host))]
        with suppress(OSError, UnicodeError):
            async with asyncio.timeout(_TIMEOUT):
                return [unwrapped(ip_address(text)) for text in await resolve(host, 0)]
        return self._known.get(host, [])

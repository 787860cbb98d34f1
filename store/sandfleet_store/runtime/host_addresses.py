"""This host's IP addresses, and how a server makes them known to workers."""

import asyncio
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NoReturn

from ..ledger import Ledger
from .retries import repeat_forever

_ANNOUNCE_EVERY = 60.0
_LISTED_FOR = 3600.0


async def own_addresses() -> frozenset[IPv4Address | IPv6Address]:
    from pyroute2 import AsyncIPRoute  # slow to load, and the embedded fleet's server does without it

    async with AsyncIPRoute() as routes:
        found = [entry.get("local") or entry.get("address") async for entry in await routes.addr("dump")]
    return frozenset(ip_address(text) for text in found if text)


async def announce_server(ledger: Ledger) -> NoReturn:
    """Every address of the host, since a proxy there may serve the API at another than `listen`."""

    async def announce() -> None:
        found = [each for each in await own_addresses() if not each.is_loopback and not each.is_link_local]
        await ledger.servers.announce(map(str, found), keep=_LISTED_FOR)
        await asyncio.sleep(_ANNOUNCE_EVERY)

    await repeat_forever("announcing this server's addresses", announce, longest_pause=2.0)

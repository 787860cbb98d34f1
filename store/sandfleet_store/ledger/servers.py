"""The addresses of the servers' hosts, which workers keep their guests away from."""

from collections.abc import Iterable

from .connection import LedgerConnection, key, ms


class Servers:
    def __init__(self, connection: LedgerConnection) -> None:
        self._connection = connection

    async def announce(self, addresses: Iterable[str], *, keep: float) -> None:
        """List these for `keep` seconds more, and drop those whose time is up."""
        await self._connection.run("leases/announce_server", addresses=list(addresses), keep=ms(keep))

    async def addresses(self) -> list[str]:
        with self._connection.redis() as redis:
            return [found.decode() for found in await redis.zrange(key("servers"), 0, -1)]

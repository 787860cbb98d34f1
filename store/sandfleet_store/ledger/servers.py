"""The addresses of the servers' hosts, which workers keep their guests away from."""

from collections.abc import Iterable

from .connection import LedgerSection, key, ms


class Servers(LedgerSection):
    async def announce(self, addresses: Iterable[str], *, keep: float) -> None:
        """List these for `keep` seconds more, and drop those whose time is up."""
        await self._run("leases/announce_server", addresses=list(addresses), keep=ms(keep))

    async def addresses(self) -> list[str]:
        return list(await self._call("ZRANGE", key("servers"), 0, -1))

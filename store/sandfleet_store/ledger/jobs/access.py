"""Which keys got an access token of the E2B front for which sandbox. The tokens themselves are not stored.

A signed file URL names neither, so a server has to try the token of each such pair.
"""

from typing import NamedTuple

from ..connection import LedgerSection, key

MOST_PAIRS = 4096  # of a tenant
MOST_KEYS = 16  # of a sandbox


class AccessPair(NamedTuple):
    sandbox: str
    key_id: str


class AccessIndex(LedgerSection):
    async def note(self, pair: AccessPair) -> None:
        """It stays until its sandbox ends, or newer ones pass a limit."""
        await self._run(
            "links/note_access", sandbox=pair.sandbox, key=pair.key_id, most=MOST_PAIRS, most_keys=MOST_KEYS
        )

    async def of(self, sandbox: str) -> list[AccessPair]:
        """Also those that its tenant's limit has pushed out of `since`."""
        known = await self._call("HGET", key("job", sandbox), "access_keys")
        return [AccessPair(sandbox, key_id) for key_id in (known or "").split()]

    async def since(self, mark: int, limit: int) -> tuple[list[AccessPair], int]:
        """Of all tenants, oldest first, and the mark to go on from. The last ones come again from there."""
        pairs, last = await self._run("links/read_access", mark=str(mark), limit=limit)
        return [AccessPair(*each.split()) for each in pairs], int(last)

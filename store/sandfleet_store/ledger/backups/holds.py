"""The backups that keep objects from being deleted, and what `verify` last found."""

import json
from datetime import datetime
from typing import NamedTuple

from ..connection import LedgerSection, datetime_of, key

NOTES = "backups/"
"""In the object store, a note of each kept backup."""


class KeptBackup(NamedTuple):
    id: int  # its instant, in milliseconds on the ledger's clock
    until: int


class VerifyResult(NamedTuple):
    at: datetime
    problems: int


class Backups(LedgerSection):
    async def kept(self) -> list[KeptBackup]:
        """Oldest first, with one that is being taken."""
        since = f"({await self._connection.now()}"
        flat = await self._call("ZRANGEBYSCORE", key("backups"), since, "+inf", "WITHSCORES")
        return sorted(
            KeptBackup(int(id), int(until)) for id, until in zip(flat[::2], flat[1::2], strict=True)
        )

    async def any_taken(self) -> bool:
        """Ever, so that somebody may have a file to restore."""
        return bool(await self._call("EXISTS", key("last_backup")))

    async def keep(self, backup: int, until: int | None) -> bool:
        """None releases it. False if it was not kept up to now."""
        return bool(await self._run("backups/end", id=str(backup), until=until))

    async def defer(self, name: str, expired: int | None = None) -> bool:
        """Call before deleting an object or a prefix. If a backup keeps it, it becomes garbage later.

        With `expired`, the archived jobs that ended up to then are hidden meanwhile.
        """
        return bool(await self._run("backups/defer", name=name, expired=expired))

    async def is_deferred(self, name: str) -> bool:
        return await self._call("ZSCORE", key("deferred"), name) is not None

    async def collect(self) -> None:
        """What no backup keeps any more joins the garbage."""
        await self._repeat("backups/clear_undo")
        await self._repeat("backups/collect", notes=NOTES)

    async def note_verdict(self, problems: int, *, quick: bool) -> None:
        """A quick check does not overrule one that has read every byte."""
        text = json.dumps({"format": 1, "at": await self._connection.now(), "problems": problems})
        await self._call("HSET", key("verified"), "quick", text, *(() if quick else ("full", text)))

    async def verdicts(self) -> list[VerifyResult]:
        found = map(json.loads, (await self._connection.hash("verified")).values())
        return [VerifyResult(datetime_of(each["at"]), each["problems"]) for each in found]

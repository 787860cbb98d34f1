"""What the fleet still keeps, for workers that delete their copies of the rest."""

from collections.abc import Iterable

from ..connection import LedgerConnection, key


class RetainedData:
    def __init__(self, connection: LedgerConnection) -> None:
        self._connection = connection

    async def parts(self, sha256s: Iterable[str]) -> dict[str, str]:
        """Those that a snapshot lists, each with its tenant, and the shared ones, with an empty string."""
        return dict(await self._connection.run("read_parts", parts=sorted(sha256s)))

    async def versions(self, ids: Iterable[str]) -> set[str]:
        """Of templates. A removed one stays for as long as a job or a sandbox is pinned to it."""
        asked = list(ids)
        with self._connection.redis() as redis:
            pipeline = redis.pipeline(transaction=False)
            for each in asked:
                pipeline.exists(key("snapshot", each))
            return {each for each, found in zip(asked, await pipeline.execute(), strict=True) if found}

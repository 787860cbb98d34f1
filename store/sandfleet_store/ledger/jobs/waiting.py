"""Jobs that wait for other jobs: as their children, or behind them for a group or a volume."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..connection import LedgerSection, key

_AT_ONCE = 1000


class Wait(NamedTuple):
    jobs: int  # its unfinished parents, or the jobs ahead of it in a line
    parents: Sequence[str] = ()  # some of them. `export:ID` stands for the verdict on that job's artifacts
    line: Literal["group", "volume"] | None = None
    name: str = ""
    first: str = ""


class Waiting(LedgerSection):
    async def advance(self) -> None:
        """Each script that ends a job releases some hundred others itself. This does the rest."""
        await self._repeat("jobs/advance")

    async def of(self, job: str) -> Wait | None:
        found = await self._run("jobs/read_wait", id=job)
        return Wait(**found) if found else None

    async def absent(self, tenant: str, ids: Sequence[str]) -> list[str]:
        """Those of these jobs that are not in the ledger, or not this tenant's."""
        parts = (ids[start : start + _AT_ONCE] for start in range(0, len(ids), _AT_ONCE))
        return [job for some in parts for job in await self._run("jobs/find_absent", tenant=tenant, ids=some)]

    async def with_readers(self, ids: Sequence[str]) -> set[str]:
        """Those of these jobs whose artifacts an unfinished job takes."""
        counts = await self._call("HMGET", key("readers"), *ids) if ids else []
        return {job for job, count in zip(ids, counts, strict=True) if count}

    async def named(self, batch: str, names: Sequence[str]) -> dict[str, str]:
        """The latest job of a batch for each of these names that it has."""
        ids = await self._call("HMGET", key("names", batch), *names)
        return {name: job for name, job in zip(names, ids, strict=True) if job}

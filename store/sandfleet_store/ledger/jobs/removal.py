"""The ledger's side of what a tenant deletes before retention would."""

import json
from collections.abc import AsyncGenerator
from typing import Literal

from ..connection import LedgerConnection, ms
from .record import JobRecord, job_prefix

PruneKind = Literal["uploads", "batches", "steps"]


class RecordRemoval:
    def __init__(self, connection: LedgerConnection) -> None:
        self._connection = connection

    async def time_before(self, seconds: float) -> int:
        """On the ledger's clock."""
        with self._connection.redis() as redis:
            whole, microseconds = await redis.time()
        return ms(whole + microseconds / 1e6 - seconds)

    async def ended(self, tenant: str) -> dict[str, int]:
        """When each of the tenant's ended jobs and sandboxes in the ledger ended, oldest first."""
        ended: dict[str, int] = {}
        cursor = "0"
        while True:
            step = await self._connection.run("jobs/read_ended", tenant=tenant, cursor=cursor)
            ended.update(step["ended"])
            if (cursor := step["cursor"]) == "0":
                return dict(sorted(ended.items(), key=lambda each: each[1]))

    async def remove(
        self,
        record: JobRecord,
        actor: str,
        keep_jobs: float,
        size: int | None = None,
        listed: str | None = None,
    ) -> bool:
        """`record` has its spec. An archived one has a `size`. False if it has been archived meanwhile."""
        once = json.loads(record.spec).get("idempotency_key")
        return bool(
            await self._connection.run(
                "jobs/remove",
                **{name: getattr(record, name) for name in ("id", "tenant", "state", "batch", "item")},
                kind="sandbox" if record.sandbox else "job",
                prefix=job_prefix(record.tenant, record.id),
                once=once and f"key:{once}",
                actor=actor,
                size=size,
                list=listed,
                # Or a worker that comes back with its disk would take it for one that Redis has lost.
                remember=None if record.awaited_since is None else ms(keep_jobs),
            )
        )

    async def prune(
        self, tenant: str, kind: PruneKind, before: int
    ) -> AsyncGenerator[tuple[int, list[str]], None]:
        """Remove those unused since then. Yields how many, and the objects to delete, a step at a time."""
        cursor = "0"
        while True:
            step = await self._connection.run(
                "uploads/prune", tenant=tenant, kind=kind, before=before, cursor=cursor
            )
            yield step["removed"], list(step["garbage"])
            if (cursor := step["cursor"]) == "0":
                return

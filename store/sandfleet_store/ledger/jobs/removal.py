"""The ledger's side of what a tenant deletes before retention would."""

import json
from collections.abc import AsyncGenerator
from typing import Literal

from sandfleet.errors import Conflict

from ..connection import LedgerSection, ms
from .record import JobRecord, job_prefix

PruneKind = Literal["uploads", "batches", "steps", "layers"]


class RecordRemoval(LedgerSection):
    async def ended(self, tenant: str) -> dict[str, int]:
        """When each of the tenant's ended jobs and sandboxes in the ledger ended, oldest first."""
        ended: dict[str, int] = {}
        async for step in self._scan("jobs/read_ended", tenant=tenant):
            ended.update(step["ended"])
        return dict(sorted(ended.items(), key=lambda each: each[1]))

    async def is_gone(self, record: JobRecord) -> bool:
        """Whether an archived job counts as deleted, though a backup may keep its objects."""
        times = {"created": record.created, "finished": record.finished or 0}
        prefix = job_prefix(record.tenant, record.id)
        return bool(await self._run("jobs/is_gone", id=record.id, prefix=prefix, **times))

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
        reply = await self._run(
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
        if reply == "needed":
            raise Conflict(
                f"an unfinished job takes the artifacts of job {record.id}; wait for it or cancel it"
            )
        return bool(reply)

    async def prune(
        self, tenant: str, kind: PruneKind, before: int
    ) -> AsyncGenerator[tuple[int, list[str]], None]:
        """Remove those unused since then. Yields how many, and the objects to delete, a step at a time."""
        async for step in self._scan("uploads/prune", tenant=tenant, kind=kind, before=before):
            yield step["removed"], list(step["garbage"])

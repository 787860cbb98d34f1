"""Batches: jobs that are counted, limited and cancelled together. `Jobs.submit_all` adds to one."""

import math
import re
from collections.abc import Sequence
from typing import Literal

from sandfleet.errors import NotFound, Pending
from sandfleet.models.batches import BatchSpec, BatchStatus
from sandfleet.models.results import FINAL_STATES

from ..accounts.space import quota_error
from ..connection import FORMAT, LedgerSection, datetime_of, decoded, key, ms, new_id

_ID = re.compile(r"bat_[0-9a-f]{25}")
# One that has been idle for less may be between two requests of its client, so it is not removed for room.
_GRACE = 3600.0

Standing = Literal["last", "earlier", "dropped"]


def _status(fields: dict[str, str]) -> BatchStatus:
    counts = {name[2:]: int(n) for name, n in fields.items() if name.startswith("n:") and int(n) > 0}
    return BatchStatus.model_validate(
        {
            **fields,
            "state": fields.get("stop") or ("running" if int(fields["unfinished"]) else "finished"),
            "total": sum(counts.values()),
            "counts": counts,
            "created_at": datetime_of(fields["created"]),
        }
    )


class Batches(LedgerSection):
    async def open(self, tenant: str, spec: BatchSpec, *, recount: bool = False) -> tuple[BatchStatus, bool]:
        """Make a batch, or continue the one of that name. Also returns whether it is new."""
        new = new_id("bat")
        asked = {**dict(spec), "recount": sorted(FINAL_STATES) if recount else None}
        reply = await self._run("batches/open", format=FORMAT, id=new, tenant=tenant, **asked)
        if "refused" in reply:
            raise quota_error(reply, tenant)
        if "stopping" in reply:
            raise Pending(f"batch {reply['id']} is still cancelling {reply['stopping']} jobs; ask again")
        return await self.get(tenant, reply["id"]), reply["id"] == new

    async def get(self, tenant: str, batch_id: str) -> BatchStatus:
        if _ID.fullmatch(batch_id) and (found := await self.read(tenant, [batch_id])):
            return found[batch_id]
        raise NotFound(f"no batch has the id {batch_id!r:.80}")

    async def read(self, tenant: str, ids: Sequence[str]) -> dict[str, BatchStatus]:
        with self._connection.redis() as redis:
            pipeline = redis.pipeline(transaction=False)
            for batch_id in ids:
                pipeline.hgetall(key("batch", batch_id))
            found = await pipeline.execute()
        return {each["id"]: _status(each) for each in decoded(found) if each.get("tenant") == tenant}

    async def standings(self, batch_id: str, jobs: Sequence[str]) -> dict[str, Standing]:
        """Whether each job is an item's last run, an earlier try of it, or no longer one of the batch's."""
        return dict(await self._run("batches/read_standings", id=batch_id, ids=jobs))

    async def cancel(self, tenant: str, batch_id: str, *, actor: str | None = None) -> None:
        """`advance` then cancels its jobs."""
        await self._run("batches/cancel", tenant=tenant, id=batch_id, actor=actor)

    async def advance(self, steps: float = math.inf, batch_id: str | None = None) -> None:
        """Cancel the jobs of stopped batches, and let in those that a raised cap allows."""
        await self._repeat("batches/advance", steps, id=batch_id)

    async def collect(self, keep: float, most_items: int, grace: float = _GRACE) -> None:
        await self._repeat("batches/collect", keep=ms(keep), most_items=most_items, grace=ms(grace))

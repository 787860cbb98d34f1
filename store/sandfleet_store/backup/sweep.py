"""After a restore: collect the objects that were written since the backup, which the ledger does not know."""

import time
from contextlib import aclosing

from sandfleet.errors import NotFound

from ..audit.trail import CLOCK_SKEW_MS, creation_time
from ..backends import Backends
from ..ledger.jobs.record import job_prefix, kind_of
from ..ledger.storage.parts import part_in
from ..objects import Corrupt

GRACE = 86400.0
"""They stay this long, in case the ledger that knows them turns up again."""


async def sweep(backends: Backends) -> None:
    """Safe while the fleet runs, since the ledger records every object before it is written."""
    ledger, store = backends.ledger, backends.store
    if not await ledger.restores.is_unswept():
        return
    async with aclosing(store.list("parts/")) as objects:
        async for found in objects:
            if await ledger.parts.status_of(part_in(found.key), found.key) == "unknown":
                await ledger.restores.discard(found.key, GRACE)
    async with aclosing(store.list("uploads/")) as objects:
        async for found in objects:
            tenant, _, name = found.key.removeprefix("uploads/").partition("/")
            if await ledger.uploads.status_of(tenant, name.partition("-")[0], found.key) == "unknown":
                await ledger.restores.discard(found.key, GRACE)
    await _sweep_jobs(backends)
    await _sweep_usage(backends)
    await _sweep_audit(backends)
    await ledger.restores.mark_swept()


async def _sweep_jobs(backends: Backends) -> None:
    undone, last = await backends.ledger.restores.all(), ""
    async with aclosing(backends.store.list("jobs/")) as objects:
        async for found in objects:
            _, tenant, job, *_ = *found.key.split("/"), ""
            made = creation_time(job) if job != last else None
            last = job
            if made and any(start - CLOCK_SKEW_MS < made < end + CLOCK_SKEW_MS for start, end in undone):
                try:
                    await backends.records.get(tenant, job, kind_of(job))
                except NotFound:
                    await backends.ledger.restores.discard(job_prefix(tenant, job), GRACE)
                except (Corrupt, ValueError):
                    continue  # `verify` reports it


async def _sweep_usage(backends: Backends) -> None:
    known: set[str] = set()
    async with aclosing(backends.store.list("usage/")) as objects:
        async for found in objects:
            if found.key not in known:  # it is another tenant's, or may be newer than the last look
                known = set(await backends.usage.objects(found.key.split("/")[1], with_unstored=True))
            if found.key not in known:
                await backends.ledger.restores.discard(found.key, GRACE)


async def _sweep_audit(backends: Backends) -> None:
    """The events of a tenant that is gone stay for as long as any others, though no request reads them."""
    for tenant in await backends.trail.stored_tenants():
        for part in await backends.trail.orphans(tenant):
            left = part.time / 1000 + backends.settings.keep_audit - time.time()
            await backends.ledger.restores.discard(part.key, max(left, GRACE))

"""Count against tenants' quotas what an earlier release stored without counting it."""

from collections import Counter, deque
from contextlib import suppress

from sandfleet.errors import NotFound
from sandfleet_store.backends import Backends
from sandfleet_store.ledger.jobs.record import job_prefix
from sandfleet_store.runtime.aio import for_each_concurrently
from sandfleet_store.runtime.retries import log_and_continue

from .archive import AT_ONCE, COUNTED, Archive, last_of

_REPEATS_WITHIN = 2000  # jobs; servers that archive at once each write a list of the same ones


async def recount(backends: Backends) -> None:
    """Safe at any time, and on several servers at once."""
    accounts, archive = backends.ledger.accounts, Archive(backends)
    # All of Redis first, so that a store which is away holds up none of it.
    for job_id in [job_id async for job_id in accounts.recount()]:
        with log_and_continue("counting a job's artifacts", job=job_id):
            await _count_artifacts(backends, archive, job_id)
    recent: deque[str] = deque(maxlen=_REPEATS_WITHIN)
    for name in await archive.lists():
        if name.endswith(COUNTED) or await backends.ledger.backups.is_deferred(name):
            continue
        if not await accounts.is_counted(name):
            with log_and_continue("counting archived jobs", list=name), suppress(NotFound):
                prefixes = set(await archive.prefixes(name)).difference(recent)
                await accounts.count_archive(name, last_of(name), await _sizes(archive, prefixes))
                recent += prefixes


async def _count_artifacts(backends: Backends, archive: Archive, job_id: str) -> None:
    if record := await backends.ledger.jobs.find(None, job_id):
        size = await archive.size(job_prefix(record.tenant, job_id)) - record.log_bytes
        await backends.ledger.accounts.count_artifacts(job_id, None, max(size, 0))


async def _sizes(archive: Archive, prefixes: set[str]) -> Counter[str]:
    """By tenant."""
    sizes: Counter[str] = Counter()

    async def add(prefix: str) -> None:
        size = await archive.size(prefix)
        sizes[prefix.split("/")[1]] += size

    await for_each_concurrently(AT_ONCE, add, prefixes)
    return sizes

"""The archive of ended jobs in the object store, and the lists by which it is counted and expires."""

import json
import secrets
from collections.abc import Sequence

from sandfleet_store.backends import Backends
from sandfleet_store.ledger.connection import FORMAT
from sandfleet_store.ledger.jobs.jobs import ArchivedJobs
from sandfleet_store.ledger.jobs.record import JobRecord, job_prefix
from sandfleet_store.log_format import segment_key
from sandfleet_store.records import archive_key
from sandfleet_store.runtime.aio import for_each_concurrently
from sandfleet_store.runtime.retries import log_and_continue

AT_ONCE = 4
# Lists of archived jobs, named by when the last of them ended. Expiry reads these, not every job.
LISTS = "expiry/"
COUNTED = "-counted"  # ends the name of a list whose jobs were counted as they left the ledger


def last_of(name: str) -> int:
    return int(name.removeprefix(LISTS).partition("-")[0])


class Archive:
    def __init__(self, backends: Backends) -> None:
        self._ledger, self._store = backends.ledger, backends.store

    async def lists(self) -> list[str]:
        return sorted([found.key async for found in self._store.list(LISTS)])

    async def prefixes(self, name: str) -> list[str]:
        """Of the jobs in a list."""
        return list(json.loads(await self._store.get_bytes(name))["jobs"])

    async def size(self, prefix: str) -> int:
        return sum([found.size async for found in self._store.list(prefix)])

    async def move(self, ids: Sequence[str]) -> int:
        """Move these out of the ledger, and return how many of them had to stay."""
        found = await self._ledger.jobs.read(None, ids, without=("spec", "summary", "result", "grade_result"))
        if not (records := [record for record in found.values() if record]):
            return 0
        last = max(record.finished or 0 for record in records)
        name = f"{LISTS}{last}-{secrets.token_hex(4)}{COUNTED}"
        listed = {"format": FORMAT, "jobs": [job_prefix(record.tenant, record.id) for record in records]}
        await self._store.put_bytes(name, json.dumps(listed).encode())
        sizes: dict[str, int] = {}

        async def store(job_id: str) -> None:
            with log_and_continue("archiving a job", job=job_id):
                sizes[job_id] = await self._store_record(job_id)

        await for_each_concurrently(AT_ONCE, store, [record.id for record in records])
        await self._ledger.jobs.forget(list(sizes), ArchivedJobs(name, last, sizes))
        return len(records) - len(sizes)

    async def _store_record(self, job_id: str) -> int:
        """Return the size of all its objects, or 0 if it has left the ledger meanwhile."""
        # Read whole one at a time: a spec may be as large as a request's body.
        record = await self._ledger.jobs.find(None, job_id, whole=True)
        if not record or (tails := await self._store_tails(record)) is None:
            return 0
        text = record.to_archive(tails)
        await self._store.put_bytes(archive_key(record.tenant, job_id), text)
        if _may_have_more(record):
            return await self.size(job_prefix(record.tenant, job_id))
        return len(text) + record.log_bytes + sum(tails.values())

    async def _store_tails(self, record: JobRecord) -> dict[int, int] | None:
        """Save the live logs of attempts whose worker was lost. None if another server has done it all."""
        changed = {}
        for attempt in range(1, record.attempts + 1):
            if log := record.log(attempt):
                tail = await self._ledger.jobs.tail(record.id, attempt, log.stored, log.stored)
                if tail is None:
                    return None
                if tail:
                    await self._store.put_bytes(segment_key(log.prefix, log.stored), tail)
                    changed[attempt] = len(tail)
        return changed


def _may_have_more(record: JobRecord) -> bool:
    """Than its record and the logs that it names. Listing costs money on S3, so most jobs skip it."""
    if record.sandbox or not record.attempts:
        return False
    return record.attempts > 1 or not record.has_result or record.has_artifacts

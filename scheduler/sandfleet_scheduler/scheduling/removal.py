"""Delete what a tenant asks to remove, before retention would."""

import time
from collections import Counter
from contextlib import aclosing, suppress
from functools import partial

from sandfleet.errors import Conflict, NotFound, Unavailable
from sandfleet.models.fleet import Pruned
from sandfleet_store.backends import Backends
from sandfleet_store.ledger.connection import ms
from sandfleet_store.ledger.jobs.record import JobRecord, job_prefix, kind_of
from sandfleet_store.ledger.jobs.removal import PruneKind
from sandfleet_store.runtime.aio import for_each_concurrently
from sandfleet_store.runtime.retries import log_and_continue

from .archive import AT_ONCE, Archive

_PRUNE_FOR = 10.0  # seconds of one request
_STEP = 200  # jobs between two looks at the clock
_LIKELY_LISTS = 64


async def delete_garbage(backends: Backends, name: str) -> bool:
    """An object, or a prefix of objects. If this fails it stays garbage, which retention deletes."""
    with log_and_continue("deleting garbage", key=name):
        if not await backends.ledger.backups.defer(name):
            await (backends.store.delete_prefix if name.endswith("/") else backends.store.delete)(name)
            await backends.ledger.uploads.deleted(name)
        return True
    return False


class Pruner:
    """For one request."""

    def __init__(self, backends: Backends, tenant: str, actor: str) -> None:
        self._backends, self._tenant, self._actor = backends, tenant, actor
        self._ledger, self._archive = backends.ledger, Archive(backends)
        self._keep_jobs = backends.settings.keep_jobs
        self._removed: Counter[str] = Counter()
        self._deadline = time.monotonic() + _PRUNE_FOR

    async def remove_job(self, job_id: str) -> None:
        if not (record := await self._backends.records.get(self._tenant, job_id)).done:
            raise Conflict(f"job {job_id} is still {record.state}; wait for it or cancel it, then remove it")
        if not await self._remove_from_ledger(job_id):
            record = await self._backends.records.get(self._tenant, job_id)
            await self._remove_archived(record, await self._list_of(record))
            if not await delete_garbage(self._backends, job_prefix(self._tenant, job_id)):
                raise Unavailable(f"the object store did not delete job {job_id}; the fleet keeps trying")
        if record.grader:  # last, since the job may be refused
            with suppress(NotFound):
                await self.remove_job(record.grader)

    async def prune(self, older_than: float) -> Pruned:
        before = await self._ledger.connection.now() - ms(older_than)
        done = await self._prune_ledger(before) and await self._prune_archive(before)
        kinds: tuple[PruneKind, ...] = ("uploads", "batches", "steps", "layers")
        for kind in kinds:
            done = done and await self._prune_unused(kind, before)
        pruned = Pruned.model_validate({**self._removed, "more": not done})
        noted = {"older_than": older_than, **pruned.model_dump(exclude={"more"})}
        await self._ledger.audit.note(self._tenant, "tenant.pruned", self._tenant, self._actor, **noted)
        return pruned

    @property
    def _late(self) -> bool:
        """Each request removes something, so that repeating it comes to an end."""
        return bool(self._removed.total()) and time.monotonic() > self._deadline

    async def _prune_ledger(self, before: int) -> bool:
        ended = await self._ledger.removal.ended(self._tenant)
        ids = [id for id in ended if ended[id] <= before]

        async def remove(job_id: str) -> None:
            with suppress(Conflict):  # a job still takes its artifacts
                await self._remove_from_ledger(job_id)

        for start in range(0, len(ids), _STEP):
            if self._late:
                return False
            await for_each_concurrently(AT_ONCE, remove, ids[start : start + _STEP])
        return True

    async def _prune_archive(self, before: int) -> bool:
        accounts = self._ledger.accounts
        kept = 0  # the first lists, which have jobs whose artifacts are still needed
        while names := (await accounts.archives(self._tenant, "-inf", before, _STEP + kept))[kept:]:
            for name in names:
                if self._late:
                    return False
                if await self._prune_list(name, before):
                    await accounts.refund_archives(self._tenant, [name])
                else:
                    kept += 1
        for name in await accounts.archives(self._tenant, before + 1, "+inf", 1):  # it may begin earlier
            await self._prune_list(name, before)
        return True

    async def _prune_list(self, name: str, before: int) -> bool:
        """False if a job still takes the artifacts of one in it."""

        async def remove(job_id: str) -> None:
            with suppress(NotFound, Conflict):
                record = await self._backends.records.get(self._tenant, job_id, kind_of(job_id))
                if record.archived and (record.finished or 0) <= before:
                    await self._remove_archived(record, name)
                    await delete_garbage(self._backends, job_prefix(self._tenant, job_id))

        await for_each_concurrently(AT_ONCE, remove, jobs := await self._own_jobs(name))
        return not await self._ledger.waiting.with_readers(jobs)

    async def _prune_unused(self, kind: PruneKind, before: int) -> bool:
        async with aclosing(self._ledger.removal.prune(self._tenant, kind, before)) as steps:
            async for removed, garbage in steps:
                self._removed[kind] += removed
                await for_each_concurrently(AT_ONCE, partial(delete_garbage, self._backends), garbage)
                if removed and self._late:
                    return False
        return True

    async def _remove_from_ledger(self, job_id: str) -> bool:
        record = await self._ledger.jobs.find(self._tenant, job_id, whole=True)
        if not (record and await self._ledger.removal.remove(record, self._actor, self._keep_jobs)):
            return False
        self._removed["jobs"] += 1
        await delete_garbage(self._backends, job_prefix(self._tenant, job_id))
        return True

    async def _remove_archived(self, record: JobRecord, listed: str | None) -> None:
        size = await self._archive.size(job_prefix(self._tenant, record.id))
        await self._ledger.removal.remove(record, self._actor, self._keep_jobs, size, listed)
        self._removed["jobs"] += 1

    async def _list_of(self, record: JobRecord) -> str | None:
        """Jobs are archived in the order of their ends, so it is among the first that reach that far."""
        since = record.finished or 0
        for name in await self._ledger.accounts.archives(self._tenant, since, "+inf", _LIKELY_LISTS):
            if record.id in await self._own_jobs(name):
                return name
        return None

    async def _own_jobs(self, name: str) -> list[str]:
        try:
            owned = [prefix.split("/")[1:3] for prefix in await self._archive.prefixes(name)]
        except NotFound:  # it has just expired
            return []
        return [job_id for tenant, job_id in owned if tenant == self._tenant]

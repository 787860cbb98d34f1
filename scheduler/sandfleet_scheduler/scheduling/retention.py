"""Move finished jobs from Redis to the object store, and delete what is past its time.

Each step writes before it removes and is safe to repeat, so any server may run it, or die in it.
A step or an object that fails is left for a later round, and the rest goes on.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from sandfleet.errors import NotFound
from sandfleet.models.spec.units import MIB
from sandfleet_store.backends import Backends
from sandfleet_store.backup.notes import note_fleet
from sandfleet_store.backup.sweep import sweep
from sandfleet_store.ledger.accounts.tenants import Tenant
from sandfleet_store.ledger.connection import ms
from sandfleet_store.ledger.jobs.record import JobRecord
from sandfleet_store.objects import Corrupt
from sandfleet_store.records import archive_key
from sandfleet_store.runtime.aio import background, for_each_concurrently
from sandfleet_store.runtime.retries import log_and_continue, repeat_forever

from .archive import AT_ONCE, LISTS, Archive, last_of
from .recount import recount
from .removal import delete_garbage

_STEP = 200  # records
_DEEP_CLEAN_EVERY = 120  # rounds; listing the store costs money on S3
_ABANDONED_UPLOAD = 86400.0
_RECOUNT_EVERY = 86400.0
_OUTAGE = 20  # deletions that fail in a row


class Retention:
    def __init__(self, backends: Backends) -> None:
        self._backends, self._archive = backends, Archive(backends)
        self._settings, self._ledger, self._store = backends.settings, backends.ledger, backends.store
        self._rounds = 0
        self._stuck = 0  # the oldest records, which could not be archived

    async def run(self) -> None:
        pause = self._settings.retention_every
        async with background(
            repeat_forever("counting stored bytes", self._recount, longest_pause=pause),
            repeat_forever("sweeping after a restore", self._sweep, longest_pause=pause),
            repeat_forever("noting that the fleet runs", self._note_fleet, longest_pause=pause),
        ):
            await repeat_forever("retention", self._round, longest_pause=pause)

    async def _recount(self) -> None:
        await recount(self._backends)
        await asyncio.sleep(_RECOUNT_EVERY)

    async def _sweep(self) -> None:
        await sweep(self._backends)
        await asyncio.sleep(self._settings.retention_every)

    async def _note_fleet(self) -> None:
        if await self._ledger.backups.any_taken():
            await note_fleet(self._backends)
        await asyncio.sleep(self._settings.retention_every)

    async def _round(self) -> None:
        if await self.clean():
            await asyncio.sleep(self._settings.retention_every)

    async def clean(self) -> bool:
        """Take every step once. Returns False if more jobs are due for the archive already."""
        settings, ledger, trail = self._settings, self._ledger, self._backends.trail
        tenants, caught_up = await ledger.tenants.all(), True
        with log_and_continue("archiving"):
            caught_up = await self._archive_for(settings.retention_every)
        with log_and_continue("collecting old kits and stock images"):
            await ledger.shared_builds.collect([each.name for each in tenants], settings.keep_uploads)
        with log_and_continue("collecting snapshots"):
            await ledger.snapshots.collect(settings.keep_parts, settings.keep_uploads)
        await _each(tenants, "evicting caches", self._evict_caches)
        with log_and_continue("collecting batches"):
            await ledger.batches.collect(settings.keep_jobs, settings.ledger_items)
        with log_and_continue("refunding expired keys"):
            await ledger.accounts.collect()
        with log_and_continue("releasing backups"):
            await ledger.backups.collect()
        with log_and_continue("deleting garbage"):
            await self.collect_uploads()
        await _each(tenants, "storing audit events", lambda tenant: trail.seal_due(tenant.name))
        sample = partial(ledger.meters.sample_storage, keep=settings.keep_usage)
        await _each(tenants, "metering stored bytes", lambda tenant: sample(tenant.name))
        await _each(tenants, "storing usage", lambda tenant: self._backends.usage.store_due(tenant.name))
        await _each(tenants, "making room in the ledger", self._make_room)
        if self._rounds % _DEEP_CLEAN_EVERY == 0 or settings.keep_jobs < _ABANDONED_UPLOAD:
            await self._deep_clean(tenants)
        self._rounds += 1
        return caught_up

    async def _evict_caches(self, tenant: Tenant) -> None:
        settings, ledger = self._settings, self._ledger
        while await ledger.volumes.evict(tenant.name, settings.keep_caches):
            await ledger.snapshots.collect(settings.keep_parts, settings.keep_uploads)

    async def _deep_clean(self, tenants: list[Tenant]) -> None:
        trail, vault, keep_audit = self._backends.trail, self._backends.vault, self._settings.keep_audit
        with log_and_continue("expiring jobs"):
            await self.expire()
        await _each(tenants, "expiring audit events", lambda tenant: trail.expire(tenant.name, keep_audit))
        await _each(tenants, "counting audit events", lambda tenant: trail.recount(tenant.name))
        usage, keep_usage = self._backends.usage, self._settings.keep_usage
        await _each(tenants, "expiring usage", lambda tenant: usage.expire(tenant.name, keep_usage))
        await _each(tenants, "expiring secrets", lambda tenant: vault.purge_expired(tenant.name))
        with log_and_continue("aborting stale uploads"):
            await self._store.abort_stale_uploads(_ABANDONED_UPLOAD)

    async def _archive_for(self, seconds: float) -> bool:
        """Return whether it has caught up. In a busy fleet more is always due, and the rest must not wait."""
        deadline = time.monotonic() + seconds
        while await self.archive() == _STEP:
            if time.monotonic() >= deadline:
                return False
        self._stuck = 0
        return True

    async def archive(self) -> int:
        """Move the next records to the store, and return how many were due."""
        age = min(self._settings.archive_after, self._settings.keep_jobs)
        ids = await self._ledger.jobs.to_archive(age, self._settings.ledger_jobs, _STEP, self._stuck)
        if ids:
            self._stuck += await self._archive.move(ids)
        return len(ids)

    async def _make_room(self, tenant: Tenant) -> None:
        """Past half of `max_ledger`, what has ended leaves early, so that the quota is there for new work."""

        if (quota := tenant.rules.max_ledger) is None:
            return

        async def crowded() -> bool:
            return (await self._ledger.accounts.space(tenant.name)).ledger > quota * MIB / 2

        if not await crowded():
            return
        ended = list(await self._ledger.removal.ended(tenant.name))
        while ended and await crowded():
            await self._archive.move(ended[:_STEP])
            del ended[:_STEP]
        if await crowded():
            await self._backends.trail.seal(tenant.name)

    async def expire(self) -> None:
        """Delete the records, logs and artifacts of jobs that finished more than `keep_jobs` ago."""
        cutoff, accounts = ms(time.time() - self._settings.keep_jobs), self._ledger.accounts
        # A list is written before it is counted, so one of these that the listing lacks has been deleted.
        tenants = await self._ledger.tenants.all()
        due = {each.name: await accounts.archives(each.name, "-inf", cutoff - 1) for each in tenants}
        left = set(await self._archive.lists())
        for name in sorted(left):
            with log_and_continue("expiring jobs", list=name):
                if last_of(name) < cutoff and await self._delete_list(name):
                    left.remove(name)
        for tenant, names in due.items():
            await accounts.refund_archives(tenant, [name for name in names if name not in left])
        await accounts.forget_counted(cutoff)

    async def _delete_list(self, name: str) -> bool:
        """With its jobs. It stays for as long as any of them does. What a backup keeps counts as deleted."""
        backups = self._ledger.backups
        if await backups.is_deferred(name):
            return True
        try:
            left = set(await self._archive.prefixes(name))
        except NotFound:
            return True

        async def delete(prefix: str) -> None:
            with log_and_continue("deleting a job", prefix=prefix):
                is_listed_later = predates_restore and await self._ended_after(prefix, last_of(name))
                if not (is_listed_later or (needed and await backups.defer(prefix))):
                    await self._store.delete_prefix(prefix)
                left.remove(prefix)

        jobs = {prefix.split("/")[2]: prefix for prefix in sorted(left)}
        needed = await self._ledger.waiting.with_readers(list(jobs))
        # As a whole where it can be, so that Redis keeps nothing of each job.
        if not needed and await backups.defer(name, expired=last_of(name)):
            return True
        predates_restore = any(last_of(name) < at for _, at in await self._ledger.restores.all())
        await for_each_concurrently(AT_ONCE, delete, [jobs[job] for job in jobs if job not in needed])
        if not left:
            await self._store.delete(name)
        return not left

    async def _ended_after(self, prefix: str, last: int) -> bool:
        """A list that was written after a backup may name jobs which its restore has brought back to life."""
        _, tenant, job, _ = prefix.split("/")
        if await self._ledger.jobs.find(tenant, job):
            return True
        with suppress(NotFound, Corrupt, ValueError):
            record = JobRecord.from_archive(await self._store.get_bytes(archive_key(tenant, job)))
            return (record.finished or 0) > last
        return False

    async def _delete_garbage(self, name: str) -> bool:
        """A list of archived jobs is garbage once no backup keeps it, and its jobs go with it."""
        if not name.startswith(LISTS):
            return await delete_garbage(self._backends, name)
        with log_and_continue("expiring jobs", list=name):
            if await self._delete_list(name):
                await self._ledger.uploads.deleted(name)
                return True
        return False

    async def collect_uploads(self) -> None:
        """And all other garbage: parts of snapshots, and what tenants have removed."""
        uploads, settings = self._ledger.uploads, self._settings
        failed: set[str] = set()
        in_a_row = 0
        collect = partial(uploads.collect, settings.keep_uploads, settings.keep_workers)
        while garbage := [name for name in await collect() if name not in failed]:
            for name in garbage:
                if await self._delete_garbage(name):
                    in_a_row = 0
                    continue
                failed.add(name)
                await uploads.give_up(name)
                if (in_a_row := in_a_row + 1) == _OUTAGE:
                    return


async def _each(tenants: list[Tenant], what: str, step: Callable[[Tenant], Awaitable[object]]) -> None:
    for tenant in tenants:
        with log_and_continue(what, tenant=tenant.name):
            await step(tenant)

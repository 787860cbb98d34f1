"""Checks what jobs and sandboxes have stored, in the ledger and in the archive."""

import json
import time
from contextlib import aclosing, suppress
from datetime import datetime

from sandfleet.errors import NotFound
from sandfleet.models.results import Artifact

from ..audit.trail import creation_time
from ..backends import Backends
from ..ledger.connection import ms
from ..ledger.jobs.record import JobRecord, kind_of
from ..log_format import SEGMENT, segment_key
from ..objects import Corrupt
from ..records import archive_key, artifact_key
from .objects import Fault, ObjectChecker, fault_of


class JobChecker:
    def __init__(self, backends: Backends, objects: ObjectChecker) -> None:
        self._backends, self._ledger, self._objects = backends, backends.ledger, objects

    async def output(self, record: JobRecord) -> list[Fault]:
        """The logs of all its attempts, and its artifacts."""
        faults, log = [], None
        for attempt in range(1, record.attempts + 1):
            if log := record.log(attempt):
                for offset in range(0, log.stored, SEGMENT):
                    size = min(log.stored - offset, SEGMENT)
                    faults += await self._objects.plain(segment_key(log.prefix, offset), size)
        if not (log and record.command_has_ended and record.has_artifacts):
            return faults
        artifacts: list[Artifact] = []

        async def read_list() -> None:
            artifacts.extend((await self._backends.records.status(record)).artifacts)

        faults += await fault_of(record.artifact_list or record.id, read_list())
        for sha256, size in {each.sha256: each.size for each in artifacts if each.sha256}.items():
            faults += await self._objects.plain(artifact_key(log.prefix, sha256), size, sha256)
        return faults

    async def listed(self, tenant: str, name: str, jobs: list[str]) -> list[Fault]:
        """Add the tenant's jobs in a list of the archive to `jobs`."""

        async def read() -> None:
            owned = [
                each.split("/") for each in json.loads(await self._backends.store.get_bytes(name))["jobs"]
            ]
            jobs.extend(job for _, owner, job, _ in owned if owner == tenant)

        is_due = self._has_expired(int(name.partition("/")[2].partition("-")[0]))
        if is_due or not await self._ledger.inventory.has_archive(tenant, name):
            return []
        return await fault_of(name, read())

    async def archived(self, tenant: str, job: str, absent: set[str]) -> list[Fault]:
        """One that has no record is added to `absent`, since its tenant may have removed it."""
        found: list[JobRecord] = []

        async def read() -> None:
            try:
                found.append(await self._backends.records.get(tenant, job, kind_of(job)))
            except NotFound:
                absent.add(job)

        faults = await fault_of(archive_key(tenant, job), read())
        if found and found[0].archived and not self._has_expired(found[0].finished or 0):
            return await self.output(found[0])
        return faults

    async def unexplained(self, tenant: str, absent: set[str]) -> set[str]:
        """Those that can have neither expired nor been removed, as far as the audit trail tells."""
        left = {job for job in absent if not self._has_expired(creation_time(job) or 0)}
        if not left:
            return left
        head, _ = await self._ledger.audit.pending(tenant, 1)
        is_cut = head.first > 1
        with suppress(Corrupt, ValueError, LookupError):  # a trail that is damaged is reported by itself
            async with aclosing(self._backends.trail.read(tenant)) as parts:
                async for lines in parts:
                    for line in lines.splitlines():
                        if is_cut:
                            begins = ms(datetime.fromisoformat(json.loads(line)["time"]).timestamp())
                            left, is_cut = {job for job in left if (creation_time(job) or 0) >= begins}, False
                        if b'.removed"' in line and json.loads(line)["event"].endswith(".removed"):
                            left.discard(json.loads(line)["subject"])
        return set() if is_cut else left

    def _has_expired(self, ended: int) -> bool:
        return ended < ms(time.time() - self._backends.settings.keep_jobs)

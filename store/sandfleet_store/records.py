"""Read a job wherever it is: in the ledger, or in the archive that retention has moved it to."""

import json
import re
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

from sandfleet.errors import HostError, NotFound
from sandfleet.models.results import JobStatus

from .ledger import Ledger
from .ledger.jobs.record import JobRecord, job_prefix
from .log_format import SEGMENT, segment_key
from .objects import ObjectStore

_IDS = {"job": re.compile(r"job_[0-9a-f]{25}"), "sandbox": re.compile(r"sbx_[0-9a-f]{25}")}


def archive_key(tenant: str, job_id: str) -> str:
    return job_prefix(tenant, job_id) + "record.json"


def artifact_key(prefix: str, sha256: str) -> str:
    """By content, so that no name from a guest is ever part of a key."""
    return f"{prefix}artifacts/{sha256}"


class Records:
    def __init__(self, ledger: Ledger, store: ObjectStore) -> None:
        self._ledger, self._store = ledger, store

    async def get(self, tenant: str, job_id: str, kind: str = "job", *, whole: bool = False) -> JobRecord:
        """With `whole`, it has its spec."""
        found = _IDS[kind].fullmatch(job_id) and await self._ledger.jobs.find(tenant, job_id, whole=whole)
        return found or await self.archived(tenant, job_id, kind)

    async def archived(self, tenant: str, job_id: str, kind: str = "job") -> JobRecord:
        """For one that was not in the ledger."""
        if _IDS[kind].fullmatch(job_id):
            with suppress(NotFound):
                record = JobRecord.from_archive(await self._store.get_bytes(archive_key(tenant, job_id)))
                if not await self._ledger.removal.is_gone(record):
                    return record
        raise NotFound(f"no {kind} has the id {job_id!r:.80}")

    async def status(self, record: JobRecord, **more: Any) -> JobStatus:
        """With its artifacts, whose list is an object of its own where it is long."""
        if record.command_has_ended and (listing := record.artifact_list):
            more = {**json.loads(await self._store.get_bytes(listing)), **more}
        return record.status(export=await self.export(record), **more)

    async def export(self, record: JobRecord) -> str | None:
        """The verdict on its artifacts, where a rule holds them."""
        return await self._ledger.approvals.export(record.id) if record.export else None

    async def log(self, record: JobRecord, attempt: int, offset: int) -> AsyncGenerator[bytes, None]:
        """The framed log from `offset` to its present end."""
        while place := record.log(attempt):
            while offset < place.stored:
                segment = await self._store.get_bytes(segment_key(place.prefix, offset))
                start = offset - offset % SEGMENT
                if not (data := segment[offset - start : place.stored - start]):
                    raise HostError(f"the stored log of job {record.id} is shorter than its record says")
                offset += len(data)
                yield data
            if record.archived:
                return
            tail = await self._ledger.jobs.tail(record.id, attempt, offset, place.stored)
            if tail is not None:
                yield tail
                return
            record = await self.get(record.tenant, record.id)

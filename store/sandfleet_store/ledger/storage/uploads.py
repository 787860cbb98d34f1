"""Which object holds each upload, and which objects nothing needs any more."""

import secrets
from typing import Literal

from ...runtime.celery_tasks import WORKER_QUEUES
from ..accounts.space import quota_error
from ..connection import LedgerConnection, LedgerSection, key, ms

COMPLETE_WITHIN = 86400.0
ObjectStatus = Literal["current", "garbage", "unknown"]


async def new_object(connection: LedgerConnection, start: str) -> str:
    """A key that no other object has had. It names the last backup, which has no need to keep it."""
    backup = await connection.call("GET", key("last_backup"))
    return f"{start}-{secrets.token_hex(6)}" + (f"-after{backup}" if backup else "")


async def object_status(connection: LedgerConnection, record: str, copy: str) -> ObjectStatus:
    """What an object of a part or an upload is to the ledger. What only a backup keeps is garbage too."""
    with connection.redis() as redis:
        reading = redis.pipeline(transaction=True).hget(record, "object").zscore(key("garbage"), copy)
        current, *discarded = await reading.zscore(key("deferred"), copy).execute()
    return "current" if current == copy.encode() else "unknown" if discarded == [None, None] else "garbage"


class Uploads(LedgerSection):
    async def begin(self, tenant: str, sha256: str, size: int) -> str:
        """Return the key at which to store a new upload, if the tenant's quotas allow it."""
        name = await new_object(self._connection, f"uploads/{tenant}/{sha256}")
        asked = {"object": name, "tenant": tenant, "size": size, "complete_within": ms(COMPLETE_WITHIN)}
        if refusal := await self._run("uploads/begin", **asked):
            raise quota_error(refusal, tenant)
        return name

    async def complete(self, tenant: str, sha256: str, name: str, size: int) -> None:
        await self._run("uploads/keep", tenant=tenant, sha256=sha256, object=name, size=str(size))

    async def keep(self, tenant: str, sha256: str) -> int | None:
        """The upload's size, or None if there is none. Its retention starts again."""
        size: int | None = await self._run("uploads/keep", tenant=tenant, sha256=sha256)
        return size

    async def report_damage(self, tenant: str, sha256: str, copy: str) -> None:
        """The next client that has these bytes sends them again."""
        await self._run("uploads/report_damage", tenant=tenant, sha256=sha256, object=copy)

    async def report_found(self, tenant: str, sha256: str, copy: str) -> None:
        """Takes back a report of damage. Only for a copy whose hash has been checked."""
        await self._run("uploads/report_found", tenant=tenant, sha256=sha256, object=copy)

    async def status_of(self, tenant: str, sha256: str, copy: str) -> ObjectStatus:
        return await object_status(self._connection, key("upload", tenant, sha256), copy)

    async def collect(self, keep_uploads: float, keep_workers: float) -> list[str]:
        """Return keys and prefixes to delete, each again and again until `deleted` is told of it."""
        keep = {"keep_uploads": ms(keep_uploads), "keep_workers": ms(keep_workers)}
        return list(await self._run("uploads/collect", queues=WORKER_QUEUES, **keep))

    async def deleted(self, name: str) -> None:
        await self._run("uploads/mark_deleted", object=name)

    async def give_up(self, name: str) -> None:
        """Make it the newest garbage: an upload that failed, or an object that cannot be deleted for now."""
        await self._call("ZADD", key("garbage"), "XX", await self._connection.now(), name)

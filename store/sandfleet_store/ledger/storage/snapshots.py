"""Snapshots. Each lists the parts that it needs."""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import BaseModel, Field, Json

from sandfleet.errors import NotFound
from sandfleet.models.sandboxes import Snapshot
from sandfleet.models.spec.units import MIB, format_size

from ...policy import Grant
from ..accounts.tenants import Tenant
from ..connection import FORMAT, LedgerSection, datetime_of, key, ms, new_id
from ..scheduling.view import StoredLane
from .costs import StorageCost

PublishReply = Literal["published", "fenced", "missing"]


class SnapshotRecord(BaseModel, frozen=True):
    id: str
    tenant: str
    source: str  # the job or sandbox that it was taken from
    size: int
    shape: StoredLane = Field(validation_alias="lane")
    compat: str  # of the workers that can resume its memory
    platform: str  # the same, for people
    grant: Json[Grant]
    labels: Json[dict[str, str]] = {}
    created: int
    expires: float
    holds: int  # by jobs, sandboxes and templates, which keep it past its expiry
    disk_only: bool = False
    hidden: bool = False

    @property
    def expired(self) -> bool:
        return self.expires <= ms(time.time())

    @property
    def visible(self) -> bool:
        return not self.hidden and (not self.expired or self.holds > 0)

    def report(self, cost: StorageCost) -> Snapshot:
        return Snapshot.model_validate(
            {
                **self.shape._asdict(),
                **vars(self),
                **cost._asdict(),
                "network": self.grant.network,
                "in_use": self.holds > 0,
                "created_at": datetime_of(self.created),
                "expires_at": None if self.expired else datetime_of(self.expires),
            }
        )


class Snapshots(LedgerSection):
    @staticmethod
    def new_id() -> str:
        return new_id("snap")

    async def publish(
        self, job: str, token: str, snapshot: str, manifest: str, parts: Sequence[str]
    ) -> PublishReply:
        """`fenced` if the attempt is over, and `missing` where a part has to be uploaded again."""
        stored = {"snapshot": snapshot, "manifest": manifest, "parts": sorted(set(parts))}
        reply: PublishReply = await self._run(
            "snapshots/publish", format=FORMAT, id=job, token=token, **stored
        )
        return reply

    async def use_suspension(self, job: str, token: str, replicas: int | None = 0) -> bool:
        """Call before a suspended job's VM runs on. False if the attempt is over."""
        return bool(
            await self._connection.run_replicated(replicas, "attempts/use_suspension", id=job, token=token)
        )

    async def find(self, snapshot: str) -> SnapshotRecord | None:
        """Whoever it belongs to, and even if it is hidden."""
        fields = await self._connection.hash("snapshot", snapshot)
        return SnapshotRecord.model_validate(fields) if fields else None

    async def get(self, tenant: str, snapshot: str) -> SnapshotRecord:
        found = await self.find(snapshot)
        if not (found and found.visible and found.tenant == tenant):
            raise NotFound(f"no snapshot has the id {snapshot!r:.80}; it may have expired or been removed")
        return found

    async def count(self, tenant: str) -> int:
        return int(await self._call("ZCARD", key("snapshots", tenant)))

    async def over_quota(self, tenant: Tenant) -> str | None:
        rules = tenant.rules
        if await self.count(tenant.name) >= rules.max_snapshots:
            return f"tenant {tenant.name} has all the {rules.max_snapshots} snapshots of its quota"
        if rules.max_snapshot_size is not None and tenant.snapshot_bytes >= rules.max_snapshot_size * MIB:
            quota = format_size(rules.max_snapshot_size)
            return f"the snapshots of tenant {tenant.name} fill its quota of {quota}"
        return None

    async def keep(self, snapshot: str, seconds: float) -> bool:
        return bool(await self._run("snapshots/keep", id=snapshot, keep=ms(seconds)))

    async def label(self, snapshot: str, labels: Mapping[str, str]) -> None:
        await self._run("snapshots/label", id=snapshot, labels=json.dumps(labels))

    async def remove(self, snapshot: str) -> None:
        await self._run("snapshots/remove", id=snapshot)

    async def collect(self, keep_parts: float, keep_shared: float) -> None:
        """What is to be deleted from the store joins the garbage of uploads."""
        await self._repeat("snapshots/collect", keep_parts=ms(keep_parts), keep_shared=ms(keep_shared))

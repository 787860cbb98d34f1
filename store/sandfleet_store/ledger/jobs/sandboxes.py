"""Sandboxes. Each is a record like a job's, placed like one, whose attempts are its runs between freezes."""

import json
from typing import NamedTuple

from sandfleet.models.sandboxes import SandboxRollback, SandboxState, SandboxStatus

from ..connection import LedgerConnection, datetime_of, ms
from .record import JobRecord

_STATES: dict[str, SandboxState] = {
    "held": "held",
    "frozen": "frozen",
    "lost": "lost",
    "cancelled": "destroyed",
}


class SandboxLocation(NamedTuple):
    """Where a sandbox runs. The token is that of this run, so a later one on the same worker differs."""

    sandbox: str
    token: str
    worker: str
    address: str


def location_of(record: JobRecord) -> SandboxLocation | None:
    fields = record.fields
    if record.state != "running" or "live" not in fields:
        return None
    return SandboxLocation(record.id, fields["token"], fields["worker"], fields["address"])


def state_of(record: JobRecord) -> SandboxState:
    """It counts as running until its freeze is durable."""
    return _STATES.get(record.state, "running" if "live" in record.fields else "queued")


def _rollback(record: JobRecord) -> SandboxRollback | None:
    if not (found := json.loads(record.fields.get("rollback", "{}"))):
        return None
    return SandboxRollback.model_validate(
        found | {at: datetime_of(found[at]) for at in ("at", "snapshot_at") if at in found}
    )


def awaited_disk(record: JobRecord) -> str | None:
    """Says where the disk of a lost sandbox is, until it is rescued."""
    if record.state != "lost" or "awaited" not in record.fields:
        return None
    worker = record.fields.get("last_worker")
    return f"{f'worker {worker}' if worker else 'its worker'} has its disk, and has not stored it yet"


def sandbox_status(record: JobRecord, waiting: str | None = None) -> SandboxStatus:
    fields, rollback = record.fields, _rollback(record)
    moments = {f"{name}_at": name for name in ("created", "expires", "finished", "rescued")}
    return SandboxStatus.model_validate(
        {
            **record.summary,
            **{name: fields.get(name) for name in ("id", "tenant", "vmm", "accel", "start")},
            **{name: datetime_of(fields[field]) for name, field in moments.items() if field in fields},
            "state": state_of(record),
            "waiting": waiting or awaited_disk(record),
            "rollback": rollback,
            "keep_unused": int(fields["keep_unused"]) / 1000 if "keep_unused" in fields else None,
            "reason": fields.get("reason") or (rollback and f"it {rollback}"),
            "snapshot": fields.get("source"),
            "worker": fields.get("last_worker"),
        }
    )


class Sandboxes:
    def __init__(self, connection: LedgerConnection) -> None:
        self._connection = connection

    async def wake(self, record: JobRecord, *, disk_only: bool = False, rescue_within: float = 0.0) -> bool:
        """Does nothing unless it is still in the state of `record`. False while its disk is awaited."""
        asked = {"state": record.state, "disk_only": disk_only, "rescue_within": ms(rescue_within)}
        return bool(await self._connection.run("wake_sandbox", id=record.id, **asked))

    async def awaits_rescue(self, record: JobRecord, rescue_within: float) -> bool:
        """Whether `wake` would say so."""
        asked = {"state": record.state, "only_ask": True, "rescue_within": ms(rescue_within)}
        return not await self._connection.run("wake_sandbox", id=record.id, **asked)

    async def freeze_queued(self, sandbox: str) -> None:
        """Does nothing unless it starts from a snapshot, and no worker has been given it yet."""
        await self._connection.run("freeze_queued", id=sandbox)

    async def extend(self, sandbox: str, lifetime: float, *, keep_unused: float | None = None) -> None:
        await self._connection.run(
            "extend_sandbox", id=sandbox, lifetime=ms(lifetime), keep_unused=keep_unused and ms(keep_unused)
        )

    async def used(self, sandbox: str) -> None:
        await self._connection.run("use_sandbox", id=sandbox)

    async def end_lifetimes(self) -> None:
        await self._connection.run("end_lifetimes")

    async def go_live(self, sandbox: str, token: str, start: str) -> bool:
        return bool(await self._connection.run("go_live", id=sandbox, token=token, start=start))

    async def saved(self, sandbox: str, token: str, keep: float) -> bool:
        """The snapshot just published is its last, and is kept for `keep` seconds even once it is not."""
        return bool(await self._connection.run("save_sandbox", id=sandbox, token=token, keep=ms(keep)))

    async def frozen(self, sandbox: str, token: str, *, again: bool) -> bool:
        """With `again` it is queued at once, to go on at another worker."""
        return bool(await self._connection.run("save_sandbox", id=sandbox, token=token, again=again))

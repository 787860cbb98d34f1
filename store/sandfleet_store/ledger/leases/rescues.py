"""The disks of sandboxes whose VM ended unasked, as their worker hands them in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from ..connection import FORMAT, LedgerSection, new_id
from ..jobs.record import JobRecord

RescueReply = Literal["store", "wait", "unknown", "done"]


@dataclass(frozen=True)
class SandboxRun:
    """One run of a sandbox. Its worker keeps this beside the disk, since Redis may lose what it knew."""

    sandbox: str
    token: str
    tenant: str
    worker: str
    previous: str  # the token of the last run that was live before it
    lane: str
    grant: str
    keep: int  # milliseconds, if its disk becomes a snapshot of its own
    snapshot: str  # the id that its disk would get, so that a repeat stores no second
    attempt: int | None = None  # its number, by which a later reset discards it

    @classmethod
    def of(cls, record: JobRecord, token: str) -> Self:
        """From the sandbox's record just before the run goes live."""
        grant = record.grant.model_dump_json(exclude_defaults=True)
        known = record.worker or "", record.last_run, record.lane_name, grant, int(record.keep_snapshots)
        return cls(record.id, token, record.tenant, *known, new_id("snap"), record.attempts)


class Rescues(LedgerSection):
    async def report(self, run: SandboxRun, *, was_live: bool, stored: bool = False) -> RescueReply:
        """Say that the disk is here, or once it is published, that it is `stored`."""
        asked = vars(run) | {"id": run.sandbox, "snapshot": run.snapshot if stored else None}
        verdict: RescueReply = await self._run("sandboxes/rescue", was_live=was_live, **asked)
        return verdict

    async def publish(
        self, run: SandboxRun, manifest: str, parts: Sequence[str], compat: str, platform: str
    ) -> None:
        """`compat` is empty for a disk without memory. If a part was collected, `report` says so."""
        rescue = vars(run) | {"id": run.sandbox, "compat": compat, "platform": platform}
        stored = {"snapshot": run.snapshot, "manifest": manifest, "parts": sorted(set(parts))}
        await self._run("snapshots/publish", format=FORMAT, rescue=rescue, **stored)

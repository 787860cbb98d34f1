"""What VMs were given, as the records of jobs, sandboxes and snapshots have it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from ...policy import Grant
from ..connection import LedgerSection
from ..scheduling.view import LaneKey


@dataclass(frozen=True)
class StartConditions:
    """What decides whether an attempt may start, besides its claim."""

    grant: Grant
    snapshot: str | None  # that it starts from
    inherited: Grant | None  # that snapshot's
    approved: bool
    export_held: bool
    woken: bool  # a sandbox that was frozen or lost, even if it has no snapshot of its own yet
    held_by: str | None = None  # the job that it grades, if a rule holds that one's export


@dataclass(frozen=True)
class ExposedMemory:
    source: str  # the job or sandbox
    snapshot: str | None  # None while the sandbox runs
    template: str
    grant: Grant


class Grants(LedgerSection):
    async def start_conditions(self, job: str) -> StartConditions:
        found = await self._run("attempts/read_grant", id=job)
        return StartConditions(
            Grant.model_validate_json(found["grant"] or "{}"),
            found["snapshot"] or None,
            Grant.model_validate_json(found["inherited"]) if found["inherited"] else None,
            approved=found["verdict"] == "approved",
            export_held=bool(found["export"]),
            woken=bool(found["woken"]),
            held_by=found["held_by"] or None,
        )

    async def put(self, job: str, token: str, grant: Grant, export: str | None = None) -> None:
        """Its snapshots from now on carry this. `export` is why its artifacts wait for an approval."""
        text = grant.model_dump_json(exclude_defaults=True)
        await self._run("attempts/put_grant", id=job, token=token, grant=text, export=export)

    async def hold(self, job: str, token: str, reason: str) -> None:
        """Undo the claim of an attempt that has no VM yet, and have it wait for an approval."""
        await self._run("attempts/hold_claimed", id=job, token=token, reason=reason)

    async def keep_suspension(self, job: str, token: str) -> str | None:
        """For a suspended job that may not go on: keep its snapshot, and return the id of that."""
        return await self._run("attempts/keep_suspension", id=job, token=token) or None

    async def exposed_memories(self, tenant: str) -> AsyncIterator[ExposedMemory]:
        """Those of the tenant's snapshots and live sandboxes that were given secrets."""
        for index in ("snapshots", "sandboxes"):
            after = "0"
            while after:
                page = await self._run("snapshots/read_exposed", tenant=tenant, index=index, after=after)
                for source, snapshot, lane, grant in page["found"]:
                    template = LaneKey.decode(lane).template
                    yield ExposedMemory(source, snapshot or None, template, Grant.model_validate_json(grant))
                after = page["next"]

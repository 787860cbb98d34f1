"""Sandboxes. Each is a record like a job's, placed like one, whose attempts are its runs between freezes."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from sandfleet.errors import Conflict
from sandfleet.models.sandboxes import HeldChange

from ...histograms import BOUNDS
from ...policy import Grant
from ...runtime import tracing
from ..accounts.audit import details
from ..connection import LedgerSection, key, ms
from .record import JobRecord
from .submission import REQUEST_MEMORY

ChangeReply = Literal["done", "stale", "unsaved"]


class ChangeRequest(NamedTuple):
    actor: str
    id: str | None = None  # by which a repeat is known
    replicas: int | None = 0  # that must have the change
    content: str = "-"  # a hash of what it asks for


class ResetStart(NamedTuple):
    snapshot: str | None  # None for its template
    disk_only: bool
    grant: Grant
    has_inputs: bool = False  # unlike its first start, after which they are placed again


class Sandboxes(LedgerSection):
    async def wake(self, record: JobRecord, *, disk_only: bool = False, rescue_within: float = 0.0) -> bool:
        """Does nothing unless it is still in the state of `record`. False while its disk is awaited."""
        asked = {"state": record.state, "disk_only": disk_only, "rescue_within": ms(rescue_within)}
        return bool(await self._run("sandboxes/wake", id=record.id, trace=tracing.current_text(), **asked))

    async def awaits_rescue(self, record: JobRecord, rescue_within: float) -> bool:
        """Whether `wake` would say so."""
        asked = {"state": record.state, "only_ask": True, "rescue_within": ms(rescue_within)}
        return not await self._run("sandboxes/wake", id=record.id, **asked)

    async def freeze_queued(self, sandbox: str) -> None:
        """Does nothing unless it starts from a snapshot, and no worker has been given it yet."""
        await self._run("sandboxes/freeze_queued", id=sandbox)

    async def extend(
        self, sandbox: str, lifetime: float, *, keep_unused: float | None = None, unpause: str | None = None
    ) -> bool:
        """False if it has ended, or is paused. With an actor as `unpause`, false unless it is paused."""
        times = {"lifetime": ms(lifetime), "keep_unused": keep_unused and ms(keep_unused)}
        return bool(await self._run("sandboxes/extend", id=sandbox, unpause=unpause, **times))

    async def pause(self, sandbox: str, keep: float, actor: str, *, disk_only: bool = False) -> None:
        what = "disk" if disk_only else "memory"
        await self._run("sandboxes/pause", id=sandbox, what=what, keep=ms(keep), actor=actor)

    async def mark_resumed(self, sandbox: str) -> None:
        await self._run("sandboxes/mark_resumed", id=sandbox)

    async def is_repeat(self, tenant: str, sandbox: str, request: ChangeRequest) -> bool:
        earlier = request.id and await self._call("GET", key("once", tenant, f"request:{request.id}"))
        if earlier and earlier != f"{sandbox} {request.content}":
            raise Conflict("this request id was used for another request; send a new one with each")
        return bool(earlier)

    async def set_network(self, seen: JobRecord, grant: Grant, request: ChangeRequest) -> bool:
        """False if it is no longer as it was `seen`, or a worker is starting it."""
        return await self._change("sandboxes/set_network", seen, grant, request, {}) == "done"

    async def reset(
        self, seen: JobRecord, start: ResetStart, request: ChangeRequest, claim_within: float
    ) -> ChangeReply:
        """`stale` if it is no longer as it was `seen`, and `unsaved` until its volumes have been saved."""
        noted = {"snapshot": start.snapshot, "disk_only": start.disk_only or None}
        asked: dict[str, Any] = {**noted, "claim_within": ms(claim_within), "has_inputs": start.has_inputs}
        return await self._change(
            "sandboxes/reset", seen, start.grant, request, noted, trace=tracing.current_text(), **asked
        )

    async def _change(
        self,
        script: str,
        seen: JobRecord,
        grant: Grant,
        request: ChangeRequest,
        noted: Mapping[str, Any],
        **more: Any,
    ) -> ChangeReply:
        network = grant.network.model_dump(exclude_defaults=True) or "none"
        reply: ChangeReply = await self._connection.run_replicated(
            request.replicas,
            script,
            id=seen.id,
            seen_grant=seen.grant_text,
            seen_changes=seen.changes,
            grant=grant.model_dump_json(exclude_defaults=True),
            has_network=bool(grant.network),
            actor=request.actor,
            request=request.id,
            content=request.content,
            remember=ms(REQUEST_MEMORY),
            noted=details({"network": network, **noted}),
            **more,
        )
        return reply

    async def hold_change(self, sandbox: str, change: HeldChange) -> None:
        """The ledger gives it its number."""
        text = change.model_dump_json(exclude={"number", "verdict"}, exclude_none=True)
        await self._run("sandboxes/hold_change", id=sandbox, change=text)

    async def mark_used(self, sandbox: str) -> None:
        await self._run("sandboxes/mark_used", id=sandbox)

    async def end_lifetimes(self, keep_paused: float = 30 * 86400.0) -> None:
        await self._run("jobs/end_lifetimes", keep_paused=ms(keep_paused))

    async def go_live(self, sandbox: str, token: str, start: str) -> bool:
        return bool(await self._run("sandboxes/go_live", id=sandbox, token=token, start=start, bounds=BOUNDS))

    async def count_by_state(self) -> dict[str, int]:
        """Those that have not ended."""
        return dict(await self._run("sandboxes/count"))

    async def mark_saved(self, sandbox: str, token: str, keep: float) -> bool:
        """The snapshot just published is its last, and is kept for `keep` seconds even once it is not."""
        return bool(await self._run("sandboxes/save", id=sandbox, token=token, keep=ms(keep)))

    async def mark_frozen(self, sandbox: str, token: str, *, again: bool) -> bool:
        """With `again` it is queued at once, to go on at another worker."""
        return bool(await self._run("sandboxes/save", id=sandbox, token=token, again=again))

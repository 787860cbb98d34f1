"""The life cycle of a sandbox: wait for it, resume it, freeze it, snapshot it, destroy it."""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass

from sandfleet.errors import Conflict, HostError, Pending, Unavailable
from sandfleet.models.sandboxes import SandboxMetrics, SandboxSpec, SandboxStatus
from sandfleet_store.backends import Backends
from sandfleet_store.ledger.jobs.record import JobRecord, SandboxLocation

from ..admission.policy import check_snapshot_quota, refuse_violation
from ..scheduling.fleet_view import FleetView
from ..scheduling.wait_reasons import incompatible
from .worker_client import SandboxNotOnWorker, WorkerClient, WorkerConnectionBroken, WorkerUnreachable

_LONGEST_WAIT = 25.0
# A worker may also take calls again with no change in the ledger, after a freeze that failed.
_ASK_AGAIN = 1.0
_ANSWER_WITHIN = 5.0

# Takes topics, seconds in all and seconds between two looks. Yields when the ledger is worth reading.
Poll = Callable[[Iterable[str], float, float], AsyncGenerator[None, None]]


@dataclass(frozen=True)
class SandboxControl:
    """One sandbox, for one request."""

    backends: Backends
    view: FleetView
    workers: WorkerClient
    poll: Poll
    tenant: str
    id: str

    async def record(self, *, whole: bool = False) -> JobRecord:
        return await self.backends.records.get(self.tenant, self.id, "sandbox", whole=whole)

    async def status(self) -> SandboxStatus:
        record = await self.record()
        return record.sandbox_status(await self.view.why_waiting(record))

    async def metrics(self) -> SandboxMetrics:
        """Only the worker that runs it has any."""
        if location := (await self.record()).location:
            try:
                async with asyncio.timeout(_LONGEST_WAIT):
                    return SandboxMetrics.model_validate(await self.workers.control(location, "metrics", {}))
            except TimeoutError:
                raise Unavailable(f"the worker of sandbox {self.id} does not answer") from None
            except WorkerUnreachable as error:
                raise Unavailable(str(error)) from None
            except SandboxNotOnWorker:
                pass
        return SandboxMetrics(samples=[])

    def changes(self, *, whole: bool = False) -> "aclosing[AsyncGenerator[JobRecord, None]]":
        """Its record, now and whenever it may have changed. Raises `Pending` before a client gives up."""
        return aclosing(self._changes(whole))

    async def _changes(self, whole: bool) -> AsyncGenerator[JobRecord, None]:
        topics = f"log:{self.id}", f"end:{self.id}"
        async with aclosing(self.poll(topics, _LONGEST_WAIT, _ASK_AGAIN)) as polls:
            async for _ in polls:
                yield (record := await self.record(whole=whole))
        why = record.awaited_disk or await self.view.why_waiting(record)
        why = why or "its worker is busy with it, or does not answer"
        raise Pending(f"sandbox {self.id} is not ready: {why}")

    async def locate(self, stale: SandboxLocation | None = None) -> SandboxLocation:
        """Wait until it runs, and resume it if it is frozen. `stale` is where it was just not found."""
        queued = False
        async with self.changes() as records:
            while True:
                check_awake(record := await anext(records))
                if (location := record.location) and location != stale:
                    return location
                stale = None  # only once, so the same location is tried again after a pause
                if record.state == "frozen":
                    if queued:
                        _check_not_failed(record)
                    await self._wake(record)
                queued = True

    async def resume(self, *, disk_only: bool) -> None:
        """Wait until it runs, be it frozen or lost. A start that a rescue of its disk undoes is repeated."""
        tried, started, failure = None, False, None
        async with self.changes() as records:
            while True:
                with unless_unreachable(failure):
                    record = await anext(records)
                if record.state != "lost":
                    check_awake(record)
                if location := record.location:
                    if started or not (failure := await self._probe(location)):
                        break
                    continue
                started, failure = True, None
                origin = record.source, record.awaited_since
                if origin == tried:
                    _check_not_failed(record)
                stopped = record.state in ("frozen", "lost")
                rerouted = disk_only and record.state == "queued" and origin != tried
                if (stopped or rerouted) and await self._wake(record, disk_only=disk_only):
                    tried = origin
                    if not record.source:
                        check_usable(record)
        if record.resuming:
            await self.backends.ledger.sandboxes.mark_resumed(self.id)

    async def _wake(self, record: JobRecord, *, disk_only: bool = False) -> bool:
        """False while its disk may yet be rescued."""
        ledger, within = self.backends.ledger, self.backends.settings.rescue_within
        snapshot = await ledger.snapshots.find(record.source) if record.source and not disk_only else None
        if snapshot and (cause := incompatible(snapshot, (await self.view.read()).hosts)):
            if await ledger.sandboxes.awaits_rescue(record, within):
                return False
            raise Conflict(f"sandbox {self.id} cannot resume: {cause}; `resume --disk-only` boots its files")
        return await ledger.sandboxes.wake(record, disk_only=disk_only, rescue_within=within)

    async def _probe(self, location: SandboxLocation) -> Exception | None:
        """Why its worker does not answer for it. A dead worker's sandbox counts as running for a lease."""
        try:
            async with asyncio.timeout(_ANSWER_WITHIN * self.backends.settings.deadline_scale):
                await self.workers.control(location, "resume", {})
        except (SandboxNotOnWorker, WorkerConnectionBroken, TimeoutError) as error:
            return error
        return None

    async def freeze(self) -> JobRecord:
        async with self.changes() as records:
            record = first = await anext(records)
            # Another client's call may wake it before we look, so count its freezes too.
            while record.state != "frozen" and record.freezes == first.freezes:
                check_usable(record)
                if location := record.location:
                    with suppress(SandboxNotOnWorker):
                        await self.workers.control(location, "freeze", {})
                record = await anext(records)
        return record

    async def pause(self, actor: str, *, disk_only: bool) -> JobRecord:
        check_usable(record := await self.record())
        if record.state == "held":
            raise Conflict(f"sandbox {self.id} waits for an approval, and cannot be paused until then")
        keep = self.backends.settings.keep_sandboxes
        await self.backends.ledger.sandboxes.pause(self.id, keep, actor, disk_only=disk_only)
        return await self.freeze()

    async def unpause(self, actor: str, lifetime: float | None) -> None:
        """Once it has frozen, so that no worker is still about to freeze it."""
        record = await self.record(whole=True)
        if not record.paused:  # another request has resumed it
            return
        if record.state == "running":
            with suppress(HostError):  # or one that cannot be frozen would be out of reach for good
                await self.freeze()
        lifetime = lifetime or SandboxSpec.model_validate_json(record.spec).lifetime
        await self._set_lifetime(record, lifetime, unpause=actor)

    async def snapshot(self, keep: float, request_id: str | None, labels: Mapping[str, str] = {}) -> str:
        """Return its id."""
        ledger, asked = self.backends.ledger, {"keep": keep, "request": request_id or secrets.token_hex()}
        async with self.changes() as records:
            while True:
                check_usable(record := await anext(records))
                last = record.source if record.state == "frozen" else None
                if last and await self._differs(last, record, labels):
                    await self.locate()
                    continue
                if last and await ledger.snapshots.keep(last, keep):
                    await ledger.sandboxes.mark_used(self.id)
                    return last
                # Also while it is queued, since a full store may be what keeps it there.
                await check_snapshot_quota(ledger.snapshots, await ledger.tenants.known(self.tenant))
                if full := await ledger.accounts.stored_quota_error(self.tenant):
                    raise full
                if location := record.location:
                    with suppress(SandboxNotOnWorker):
                        return str((await self.workers.control(location, "snapshot", asked))["snapshot"])

    async def _differs(self, snapshot: str, record: JobRecord, labels: Mapping[str, str]) -> bool:
        """Then it cannot stand for the frozen sandbox. Its network decides what starts from it may reach."""
        if not (found := (record.changes or labels) and await self.backends.ledger.snapshots.find(snapshot)):
            return False
        if labels and (found.source != record.id or found.labels not in ({}, labels)):
            return True
        return bool(record.changes) and found.grant.network != record.grant.network

    async def extend(self, lifetime: float | None) -> None:
        if not await self._set_lifetime(await self.record(), lifetime):
            check_awake(await self.record())

    async def _set_lifetime(
        self, record: JobRecord, lifetime: float | None, unpause: str | None = None
    ) -> bool:
        ledger, default = self.backends.ledger, self.backends.settings.keep_sandboxes
        if record.state != "lost":
            check_usable(record)
        tenant = await ledger.tenants.known(self.tenant)
        most, age = tenant.rules.policy.lifetime or math.inf, time.time() - record.created / 1000
        if unpause and lifetime:
            lifetime = min(lifetime, most - age)
        elif (lifetime or 0) > most - age:
            cause = f"a sandbox may live at most {most:g} s in all, and this one is {age:.0f} s old"
            refuse_violation(tenant, cause)
        keep_unused = None if lifetime else default
        lifetime = lifetime or min(default, most - age)
        return await ledger.sandboxes.extend(self.id, lifetime, keep_unused=keep_unused, unpause=unpause)

    async def destroy(self, actor: str) -> JobRecord:
        async with self.changes() as records:
            while not (record := await anext(records)).done:
                await self.backends.ledger.jobs.cancel(
                    self.tenant, self.id, "destroyed on request", actor=actor
                )
        return record


def check_usable(record: JobRecord) -> None:
    reason = record.cancel or record.reason
    if record.done or record.cancel:
        raise Conflict(f"sandbox {record.id} is destroyed: {reason}")
    if record.state == "lost":
        raise Conflict(f"sandbox {record.id} is lost: {reason}{_advice(record)}")


def check_awake(record: JobRecord) -> None:
    """For what would wake a frozen sandbox."""
    check_usable(record)
    if record.paused:
        raise Conflict(f"sandbox {record.id} is paused; `resume` it first")


def _advice(record: JobRecord) -> str:
    last = record.source
    if not (awaited := record.awaited_disk):
        return f"; `resume` starts it again from its last snapshot, {last}" if last else ""
    if last:
        return f"; {awaited}. `resume` waits for that, or goes back to snapshot {last} if the worker is gone"
    return f"; {awaited}. It has no snapshot, so `resume` works once that worker has"


def _check_not_failed(record: JobRecord) -> None:
    """For a sandbox that was queued."""
    check_usable(record)
    if record.state == "frozen" and (reason := record.reason):
        raise Conflict(f"sandbox {record.id} did not resume: {reason}")


@contextmanager
def unless_unreachable(failure: Exception | None) -> Iterator[None]:
    """Clients repeat what is `Pending` without end, and would wait for ever on a wrong address."""
    try:
        yield
    except Pending:
        if isinstance(failure, WorkerUnreachable | WorkerConnectionBroken):
            raise Unavailable(str(failure)) from None
        raise

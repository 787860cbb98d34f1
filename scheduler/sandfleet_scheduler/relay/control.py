"""Wait for a sandbox to get somewhere, and wake it where a call needs it running."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager

from sandfleet.errors import Conflict, Pending, Unavailable
from sandfleet_store.ledger.jobs.record import JobRecord, SandboxLocation

from ..api.middleware.calls import current
from ..api.services import Services
from ..scheduling.wait_reasons import incompatible
from .worker_client import SandboxNotOnWorker, WorkerConnectionBroken, WorkerUnreachable

_LONGEST_WAIT = 25.0
# A worker may also take calls again with no change in the ledger, after a freeze that failed.
_ASK_AGAIN = 1.0
_ANSWER_WITHIN = 5.0


async def changes(context: Services, tenant: str, sandbox: str) -> AsyncGenerator[JobRecord, None]:
    """Yield its record now and whenever it may have changed. Raises `Pending` before a client gives up."""
    deadline = time.monotonic() + _LONGEST_WAIT
    with context.events.watch((f"log:{sandbox}", f"end:{sandbox}")) as watch:
        while True:
            yield (record := await context.records.get(tenant, sandbox, "sandbox"))
            context.check_open()
            if time.monotonic() >= deadline:
                why = record.awaited_disk or await context.why_waiting(record)
                why = why or "its worker is busy with it, or does not answer"
                raise Pending(f"sandbox {sandbox} is not ready: {why}")
            await current.get().wait(watch, recheck=_ASK_AGAIN)


def check_usable(record: JobRecord) -> None:
    reason = record.cancel or record.reason
    if record.done or record.cancel:
        raise Conflict(f"sandbox {record.id} is destroyed: {reason}")
    if record.state == "lost":
        raise Conflict(f"sandbox {record.id} is lost: {reason}{_advice(record)}")


def _advice(record: JobRecord) -> str:
    last = record.source
    if not (awaited := record.awaited_disk):
        return f"; `resume` starts it again from its last snapshot, {last}" if last else ""
    if last:
        return f"; {awaited}. `resume` waits for that, or goes back to snapshot {last} if the worker is gone"
    return f"; {awaited}. It has no snapshot, so `resume` works once that worker has"


async def wake(context: Services, record: JobRecord, *, disk_only: bool = False) -> bool:
    """False while its disk may yet be rescued."""
    sandboxes, within = context.ledger.sandboxes, context.settings.rescue_within
    last = None if disk_only else record.source
    snapshot = await context.ledger.snapshots.find(last) if last else None
    if snapshot and (cause := incompatible(snapshot, (await context.view()).hosts)):
        if await sandboxes.awaits_rescue(record, within):
            return False
        raise Conflict(f"sandbox {record.id} cannot resume: {cause}; `resume --disk-only` boots its files")
    return await sandboxes.wake(record, disk_only=disk_only, rescue_within=within)


@contextmanager
def unless_unreachable(failure: Exception | None) -> Iterator[None]:
    """Clients repeat what is `Pending` without end, and would wait for ever on a wrong address."""
    try:
        yield
    except Pending:
        if isinstance(failure, WorkerUnreachable | WorkerConnectionBroken):
            raise Unavailable(str(failure)) from None
        raise


async def resume(context: Services, tenant: str, sandbox_id: str, *, disk_only: bool) -> None:
    """Wait until it runs, be it frozen or lost. A start that a rescue of its disk undoes is repeated."""
    tried, started, silence = None, False, None
    async with aclosing(changes(context, tenant, sandbox_id)) as records:
        while True:
            with unless_unreachable(silence):
                record = await anext(records)
            if record.state != "lost":
                check_usable(record)
            if place := record.location:
                if started or not (silence := await _silence(context, place)):
                    return
                continue
            started, silence = True, None
            origin = last, _ = record.source, record.awaited_since
            if origin == tried:
                _check_not_failed(record)
            stopped = record.state in ("frozen", "lost")
            rerouted = disk_only and record.state == "queued" and origin != tried
            if (stopped or rerouted) and await wake(context, record, disk_only=disk_only):
                tried = origin
                if not last:
                    check_usable(record)


async def _silence(context: Services, place: SandboxLocation) -> Exception | None:
    """Why its worker does not answer for it. A dead worker's sandbox counts as running for a lease."""
    try:
        async with asyncio.timeout(_ANSWER_WITHIN):
            await context.relay.control(place, "resume", {})
    except (SandboxNotOnWorker, WorkerConnectionBroken, TimeoutError) as error:
        return error
    return None


def _check_not_failed(record: JobRecord) -> None:
    """For a sandbox that was queued."""
    check_usable(record)
    if record.state == "frozen" and (reason := record.reason):
        raise Conflict(f"sandbox {record.id} did not resume: {reason}")


async def running(
    context: Services, tenant: str, sandbox_id: str, *, stale: SandboxLocation | None = None
) -> SandboxLocation:
    """`stale` is a place at which it was just not found."""
    queued = False
    async with aclosing(changes(context, tenant, sandbox_id)) as records:
        while True:
            record = await anext(records)
            check_usable(record)
            if (place := record.location) and place != stale:
                return place
            stale = None  # only once, so the same place is tried again after a pause
            if record.state == "frozen":
                if queued:
                    _check_not_failed(record)
                await wake(context, record)
            queued = True

"""Wait for a sandbox to get somewhere, and wake it where a call needs it running."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from sandfleet._errors import Conflict, Pending
from sandfleet_store.ledger.record import Record
from sandfleet_store.ledger.sandboxes import Place, place_of

from ..waiting import incompatible
from .calls import current
from .context import Context

_LONGEST_WAIT = 25.0
# A worker may also take calls again with no change in the ledger, after a freeze that failed.
_ASK_AGAIN = 1.0


async def changes(context: Context, tenant: str, sandbox: str) -> AsyncGenerator[Record, None]:
    """Yield its record now and whenever it may have changed. Raises `Pending` before a client gives up."""
    deadline = time.monotonic() + _LONGEST_WAIT
    with context.events.watch((f"log:{sandbox}", f"end:{sandbox}")) as watch:
        while True:
            yield (record := await context.records.get(tenant, sandbox, "sandbox"))
            context.check_open()
            if time.monotonic() >= deadline:
                why = await context.why_waiting(record) or "its worker is busy with it, or does not answer"
                raise Pending(f"sandbox {sandbox} is not ready: {why}")
            await current.get().wait(watch, recheck=_ASK_AGAIN)


def check_usable(record: Record) -> None:
    reason = record.fields.get("cancel") or record.fields.get("reason")
    if record.done or "cancel" in record.fields:
        raise Conflict(f"sandbox {record.id} is destroyed: {reason}")
    if record.state == "lost":
        last = record.fields.get("source")
        advice = f"; `resume` starts it again from its last snapshot, {last}" if last else ""
        raise Conflict(f"sandbox {record.id} is lost: {reason}{advice}")


async def wake(context: Context, record: Record, *, disk_only: bool = False) -> None:
    snapshot = None if disk_only else await context.ledger.snapshots.find(record.fields["source"])
    if snapshot and (cause := incompatible(snapshot, (await context.view()).hosts)):
        raise Conflict(f"sandbox {record.id} cannot resume: {cause}; `resume --disk-only` boots its files")
    await context.ledger.sandboxes.wake(record, disk_only=disk_only)


async def running(context: Context, tenant: str, sandbox_id: str, *, stale: Place | None = None) -> Place:
    """`stale` is a place at which it was just not found."""
    queued = False
    async with aclosing(changes(context, tenant, sandbox_id)) as records:
        while True:
            record = await anext(records)
            check_usable(record)
            if (place := place_of(record)) and place != stale:
                return place
            stale = None  # only once, so the same place is tried again after a pause
            if record.state == "frozen":
                if queued and (reason := record.fields.get("reason")):
                    raise Conflict(f"sandbox {sandbox_id} did not resume: {reason}")
                await wake(context, record)
            queued = True

"""Release 0.1.0 kept no list of what a checkout brought, so no later checkout can replace one of its own."""

from sandfleet.errors import NotFound
from sandfleet.models.sandboxes import SandboxSpec
from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger import Ledger
from sandfleet_store.records import Records
from sandfleet_store.runtime.retries import retry_while_unavailable

from ...guest import GuestError

_MOST_ANCESTORS = 100


async def refuse_unlisted_checkout(ledger: Ledger, records: Records, tenant: str, origin: str | None) -> None:
    """Raise GuestError unless the records show that no checkout went into `origin`, or an ancestor of it."""
    if await retry_while_unavailable(
        "reading a job's ancestors", lambda: _may_have_one(ledger, records, tenant, origin)
    ):
        raise GuestError(
            f"{origin} stems from a VM that release 0.1.0 froze, which has no list of what its checkouts "
            "brought, so files that this checkout lacks would remain. Run the earlier stages again from the "
            "first, or use `--input` to lay this tree over the old one"
        )


async def _may_have_one(ledger: Ledger, records: Records, tenant: str, origin: str | None) -> bool:
    for _ in range(_MOST_ANCESTORS):
        if origin is None:
            return False
        try:
            spec = await _spec_of(ledger, records, tenant, origin)
        except NotFound:
            return True
        # That release sent a checkout as archives with `touch`, and with no mark of their own.
        if isinstance(spec, JobSpec) and any(item.touch and not item.read_only for item in spec.inputs):
            return True
        origin = spec.from_
    return True


async def _spec_of(ledger: Ledger, records: Records, tenant: str, origin: str) -> JobSpec | SandboxSpec:
    """Of a job, or of the job or sandbox that a snapshot was taken from."""
    if snapshot := await ledger.snapshots.find(origin):
        origin = snapshot.source
    kind = "sandbox" if origin.startswith("sbx_") else "job"
    record = await ledger.jobs.find(tenant, origin, whole=True) or await records.archived(
        tenant, origin, kind
    )
    if record.reset_after is not None:
        raise NotFound(f"sandbox {origin} was reset, so its spec does not name its ancestors")
    return (SandboxSpec if kind == "sandbox" else JobSpec).model_validate_json(record.spec)

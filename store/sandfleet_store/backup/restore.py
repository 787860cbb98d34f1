"""`restore`: bring up a backup's ledger in an empty Redis, beside an object store that has gone on since."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass

from sandfleet.errors import Conflict

from ..audit.trail import AuditTrail
from ..ledger import Ledger
from ..ledger.connection import datetime_of
from ..objects import ObjectStore
from . import notes
from .file import BackupReader


@dataclass(frozen=True)
class RestoreReport:
    id: int  # the backup's instant
    kept_until: int | None  # None if the store keeps nothing for it


async def check_store(backup: BackupReader, store: ObjectStore, waiting: Callable[[float], None]) -> None:
    """Raise unless this is the store of the backup's fleet, and that fleet has stopped."""
    note = await notes.noted_fleet(store)
    if not note or note.fleet != backup.manifest.fleet:
        raise Conflict(
            f"{store.uri('backups')} has no note of the fleet that {backup.path} is a backup of; "
            "check SANDFLEET_STORE_URL. If the fleet's store is lost, give an empty one and --empty-store"
        )
    if seconds := notes.silent_in(note):
        waiting(seconds)
        await notes.check_fleet_stopped(store, note)


async def check_store_empty(store: ObjectStore) -> None:
    """The restored fleet would delete all that it does not know."""
    async with aclosing(store.list()) as objects:
        async for found in objects:
            raise Conflict(f"the object store is not empty: it has {store.uri(found.key)}")


async def restore(
    backup: BackupReader,
    fleet_key: str,
    ledger: Ledger,
    store: ObjectStore,
    unpack: Callable[[], Awaitable[None]] | None = None,
) -> RestoreReport:
    """For a backup that has been checked. This changes nothing in the store, except by `unpack`."""
    await ledger.restores.begin()
    if unpack:
        await unpack()
    await ledger.restores.write(backup.commands(fleet_key))
    tenants, trail = await ledger.tenants.names(), AuditTrail(ledger, store)
    for tenant in await trail.stored_tenants():
        await (trail.catch_up if tenant in tenants else trail.begin_series)(tenant)
    instant = backup.manifest.id
    taken = datetime_of(instant).isoformat(timespec="milliseconds")
    for tenant in tenants:
        await ledger.audit.note(tenant, "fleet.restored", tenant, "operator", backup=instant, taken_at=taken)
        await ledger.restores.rename_open_segments(tenant)
    await ledger.restores.end_runs(tenants)
    kept = await notes.noted_backups(store)
    if not (is_kept := kept.get(instant, 0) > await ledger.connection.now()):
        await _report_missing(ledger, store)
    await ledger.restores.finish(instant, kept)
    return RestoreReport(instant, kept[instant] if is_kept else None)


async def _report_missing(ledger: Ledger, store: ObjectStore) -> None:
    """Or new snapshots and jobs would rely on content that the ledger takes for stored."""
    present = {found.key for folder in ("parts/", "uploads/") async for found in store.list(folder)}
    async for names in ledger.inventory.named("part"):
        for name in names:
            if (part := await ledger.inventory.part(name)) and part.object not in present:
                await ledger.parts.report_damage(name, part.object, missing=True)
    async for names in ledger.inventory.named("upload"):
        for tenant, _, sha256 in (name.partition(":") for name in names):
            if (upload := await ledger.inventory.upload(tenant, sha256)) and upload.object not in present:
                await ledger.uploads.report_damage(tenant, sha256, upload.object)

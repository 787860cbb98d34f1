"""`backup`: write a copy of the ledger to a file, and keep what it refers to."""

import io
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from sandfleet.errors import Conflict, HostError, NotFound, SandfleetError

from ..backends import Backends
from ..ledger.backups.copy import LedgerCopy, copying
from ..ledger.backups.holds import NOTES, KeptBackup
from ..ledger.connection import ms
from ..ledger.storage.parts import part_in
from ..runtime.aio import in_thread, uncancellable
from ..secrets.keys import fingerprint
from . import file, notes
from .file import BackupManifest, BackupWriter


@dataclass(frozen=True)
class BackupReport:
    id: int  # its instant
    size: int
    kept_until: int | None = None  # None where the file has the objects itself


async def back_up(backends: Backends, path: Path, keep: float) -> BackupReport:
    """The objects stay in the store, where none that the copy refers to is deleted for `keep` seconds."""
    await _refuse_foreign_store(backends)
    async with _backup(backends, path) as (writer, copy):
        manifest = await _write_ledger(backends, writer, copy)
        size = await in_thread(writer.finish, manifest)
        kept = KeptBackup(copy.id, await backends.ledger.connection.now() + ms(keep))
        await notes.note_backup(backends.store, kept)
        await notes.note_fleet(backends)
        if not await backends.ledger.backups.keep(*kept):
            raise HostError("the backup stalled for too long to keep its objects; run it again")
    return BackupReport(copy.id, size, kept.until)


async def back_up_whole(
    backends: Backends, path: Path, objects: Path, more: Mapping[str, bytes]
) -> BackupReport:
    """For a store that is the folder `objects`. The file has all of those, and `more` by name."""
    async with _backup(backends, path) as (writer, copy):
        manifest = await _write_ledger(backends, writer, copy)
        for name, content in more.items():
            writer.add(name, io.BytesIO(content))
        async with aclosing(backends.store.list()) as found:
            async for each in found:
                if not each.key.startswith((NOTES, ".check-")):
                    await in_thread(_add_object, writer, objects, each.key)
        await copy.renew()  # so nothing that the ledger refers to has been deleted
        size = await in_thread(writer.finish, manifest.model_copy(update={"embedded": True}))
        await backends.ledger.backups.keep(copy.id, None)
    return BackupReport(copy.id, size)


async def release(backends: Backends, backup: int) -> None:
    """What only this backup keeps is deleted in the next round of retention."""
    if not await backends.ledger.backups.keep(backup, None):
        raise NotFound(
            f"the fleet keeps no backup {backup}; `sandfleet backup --list` shows those that it does"
        )
    await notes.forget_backup(backends.store, backup)


async def _refuse_foreign_store(backends: Backends) -> None:
    """Our note would let a restore use that store, and its sweep would delete the other fleet's objects."""
    note = await notes.noted_fleet(backends.store)
    if note and note.fleet == notes.fleet_id(await backends.keys.load()):
        return
    is_used = note is not None
    async with aclosing(backends.store.list("parts/")) as objects:
        async for found in objects:
            if await backends.ledger.parts.status_of(part_in(found.key), found.key) != "unknown":
                return
            is_used = True
    if is_used:
        raise Conflict(
            f"the object store of {backends.store.uri('parts')} is another fleet's: "
            "this ledger knows none of its parts; check SANDFLEET_STORE_URL"
        )


@asynccontextmanager
async def _backup(backends: Backends, path: Path) -> AsyncIterator[tuple[BackupWriter, LedgerCopy]]:
    """One that fails keeps nothing, and leaves no file."""
    copy = None
    try:
        with file.writing(path) as writer:
            async with copying(backends.ledger.connection) as copy:
                yield writer, copy
    except BaseException:
        if copy:
            with suppress(SandfleetError):  # then it lapses
                await uncancellable(release(backends, copy.id))
        raise
    finally:
        with suppress(SandfleetError):  # or else retention does
            await backends.ledger.backups.collect()


async def _write_ledger(backends: Backends, writer: BackupWriter, copy: LedgerCopy) -> BackupManifest:
    fleet_key = backends.settings.need("fleet_key")
    if (key := fingerprint(fleet_key.encode())) not in copy.keys:
        raise Conflict("the fleet key has just been rotated; run this again with the new one")
    with writer.ledger(fleet_key, copy.id) as ledger:
        async with aclosing(copy.commands()) as pages:
            async for commands in pages:
                await in_thread(ledger.write, commands)
    return BackupManifest(id=copy.id, key=key, fleet=notes.fleet_id(await backends.keys.load()))


def _add_object(writer: BackupWriter, objects: Path, key: str) -> None:
    """One that has gone meanwhile was garbage, or newer than the backup."""
    try:
        source = (objects / key).open("rb")
    except FileNotFoundError:
        return
    except OSError as error:
        raise HostError(f"cannot read {objects / key}: {error.strerror}") from None
    with source:
        writer.add(file.OBJECTS + key, source)

"""What the object store itself knows of backups, since a restore has no ledger to ask.

`backups/ID.json` says until when a backup is kept. `backups/fleet.json` says whose store this is, and servers
write it again and again once there is a backup, so that a restore can tell that the fleet still runs.
"""

import asyncio
import time
from contextlib import aclosing, suppress
from typing import Literal

from pydantic import BaseModel, ValidationError

from sandfleet.errors import Conflict, NotFound

from ..backends import Backends
from ..ledger.backups.holds import NOTES, KeptBackup
from ..objects import Corrupt, ObjectStore
from ..secrets.keys import Keyring

_FLEET = f"{NOTES}fleet.json"
_MISSED_BEATS, _SLACK = 2, 2.0


class _BackupNote(BaseModel):
    format: Literal[1] = 1
    id: int
    until: int


class FleetNote(BaseModel):
    format: Literal[1] = 1
    fleet: str
    at: float  # Unix time
    every: float  # seconds


def fleet_id(keyring: Keyring) -> str:
    return keyring.derive("the fleet's id", 0).hex()[:16]


async def note_backup(store: ObjectStore, backup: KeptBackup) -> None:
    await store.put_bytes(_key(backup.id), _BackupNote(**backup._asdict()).model_dump_json().encode())


async def forget_backup(store: ObjectStore, backup: int) -> None:
    await store.delete(_key(backup))


async def noted_backups(store: ObjectStore) -> dict[int, int]:
    """Until when each is kept."""
    found = {}
    async with aclosing(store.list(NOTES)) as objects:
        async for each in objects:
            with suppress(NotFound, Corrupt, ValidationError):
                note = _BackupNote.model_validate_json(await store.get_bytes(each.key))
                found[note.id] = note.until
    return found


async def note_fleet(backends: Backends) -> None:
    fleet, every = fleet_id(await backends.keys.load()), backends.settings.retention_every
    note = FleetNote(fleet=fleet, at=time.time(), every=every)
    await backends.store.put_bytes(_FLEET, note.model_dump_json().encode())


async def noted_fleet(store: ObjectStore) -> FleetNote | None:
    with suppress(NotFound, Corrupt, ValidationError):
        return FleetNote.model_validate_json(await store.get_bytes(_FLEET))
    return None


def silent_in(note: FleetNote) -> float:
    """The seconds after which a fleet that has not written another has surely stopped."""
    longest = _MISSED_BEATS * note.every + _SLACK
    return min(max(note.at + longest - time.time(), 0), longest)


async def check_fleet_stopped(store: ObjectStore, note: FleetNote) -> None:
    """Two fleets on one store would delete each other's objects."""
    deadline = time.monotonic() + silent_in(note)
    while time.monotonic() < deadline:
        await asyncio.sleep(min(note.every / 4, 1))
        if await noted_fleet(store) != note:
            raise Conflict(
                f"a fleet is still running on the object store of {store.uri(_FLEET)}, and two fleets would "
                "delete each other's objects; stop its servers, or try the restore on a copy of the store"
            )


def _key(backup: int) -> str:
    return f"{NOTES}{backup}.json"

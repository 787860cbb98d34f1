"""The embedded fleet's backup: one file with its ledger, its objects, its key and the settings file."""

import asyncio
import ctypes
import os
import shutil
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from sandfleet import Conflict, InvalidRequest
from sandfleet.models.local import config
from sandfleet.models.local.embedded import make_private_folder
from sandfleet_store.backends import Backends
from sandfleet_store.backup import file
from sandfleet_store.backup.create import BackupReport, back_up_whole
from sandfleet_store.backup.file import BackupReader
from sandfleet_store.backup.restore import RestoreReport
from sandfleet_store.backup.restore import restore as restore_ledger
from sandfleet_store.ledger import Ledger
from sandfleet_store.objects import open_store

from ..console.output import notice
from . import control, layout, processes


async def write(fleet: Backends, path: Path) -> BackupReport:
    objects = fleet.settings.home / layout.OBJECTS
    if path.resolve().is_relative_to(objects):
        raise InvalidRequest(f"{path} is among the objects that it would hold; name a file elsewhere")
    more = {file.FLEET_KEY: fleet.settings.need("fleet_key").encode()}
    if (settings := config.config_file()) and settings.is_file():
        more[file.CONFIG] = settings.read_bytes()
    return await back_up_whole(fleet, path, objects, more)


def restore(backup: BackupReader, home: Path) -> RestoreReport:
    """Into a home that has no fleet, or only what an interrupted restore has left."""
    fleet_key = backup.choose_key([(backup.note(file.FLEET_KEY) or b"").decode(errors="replace")])
    backup.check(fleet_key)
    make_private_folder(home)
    with control.ledger_up(home):
        done = asyncio.run(_restore(backup, fleet_key, home))
    if file.CONFIG in backup:
        notice(
            f"the backup's settings are in {home / layout.RESTORED_CONFIG}; set SANDFLEET_CONFIG to use them"
        )
    return done


async def _restore(backup: BackupReader, fleet_key: str, home: Path) -> RestoreReport:
    taken = Conflict(
        f"{home} has a fleet already, and a restore replaces none; set SANDFLEET_HOME to a new folder"
    )

    async def unpack() -> None:
        shutil.rmtree(home / layout.OBJECTS, ignore_errors=True)
        for key in backup.objects():
            _unpack(backup, file.OBJECTS + key, home, Path(layout.OBJECTS, key))
        _unpack(backup, file.FLEET_KEY, home, Path(layout.KEY))
        if file.CONFIG in backup:
            _unpack(backup, file.CONFIG, home, Path(layout.RESTORED_CONFIG))
        _flush_file_system(home)

    store = open_store((home / layout.OBJECTS).as_uri())
    async with AsyncExitStack() as stack:
        stack.push_async_callback(store.close)
        ledger = await stack.enter_async_context(Ledger(processes.redis_url(home)))
        try:
            was_interrupted = await ledger.restores.was_interrupted()
        except Conflict:
            raise taken from None
        if not was_interrupted and any(os.path.lexists(home / name) for name in (layout.KEY, layout.OBJECTS)):
            raise taken
        return await restore_ledger(backup, fleet_key, ledger, store, unpack)


def _unpack(backup: BackupReader, name: str, home: Path, path: Path) -> None:
    """Always as a new plain file, whatever the archive says that the member is."""
    for folder in reversed(path.parents):
        (home / folder).mkdir(mode=0o700, exist_ok=True)
    (home / path).unlink(missing_ok=True)
    with open(home / path, "xb", opener=partial(os.open, mode=0o600)) as target, backup.open(name) as source:
        shutil.copyfileobj(source, target, 1 << 20)


def _flush_file_system(folder: Path) -> None:
    """Once for all, since a flush of each file would take far longer."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), folder)
    finally:
        os.close(descriptor)

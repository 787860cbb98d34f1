"""The embedded fleet's files in its home, and what they say about it."""

import math
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import httpx

from sandfleet import HostError
from sandfleet.models.local.embedded import api_socket, make_private_folder, socket_folder
from sandfleet.models.spec.units import MIB

# Every process of the fleet inherits this lock, so it is free exactly when all of them are gone.
ALIVE = "fleet.lock"
# Held while the fleet is being started or stopped.
CHANGING = "change.lock"
FLAGS = "flags.json"
LOG = "fleet.log"
KEY = "fleet.key"
OBJECTS = "objects"
REDIS = "redis"
RESTORED_CONFIG = "restored-config.toml"
FREEZE_WITHIN = 600.0
# MiB. Below this, Redis and a VM's first writes no longer fit.
_NEEDED_DISK = 64


def _free(folder: Path) -> float:
    for path in (folder, *folder.parents):
        with suppress(OSError):
            return shutil.disk_usage(path).free // MIB
    return math.inf


def has_fleet(home: Path) -> bool:
    return (home / KEY).exists()


def is_full(folder: Path) -> bool:
    return _free(folder) < _NEEDED_DISK


def check_free_space(folder: Path) -> None:
    """If the folder is a worker's home, its caches are shrunk first."""
    if is_full(folder):
        from sandfleet_workers.vm.disk_space import shrink_caches

        shrink_caches(folder)
    if (free := _free(folder)) < _NEEDED_DISK:
        raise HostError(f"the disk that holds {folder} is full, with {free}M left; free some space there")


def ask(home: Path, path: str) -> Any:
    """GET from the fleet if it is up, else None."""
    if not os.path.exists(api_socket(home)):
        return None
    make_private_folder(socket_folder(home))
    try:
        with httpx.Client(transport=httpx.HTTPTransport(uds=str(api_socket(home)), verify=False)) as http:
            return http.get(f"http://embedded{path}", timeout=30).raise_for_status().json()
    except httpx.HTTPError:
        return None


def end_stray_vms(home: Path) -> None:
    """VMs outlive a killed worker. The next worker would end them, but there may be none."""
    if folders := list(home.glob("worker/machines/vms/*")):
        from sandfleet_workers.host.home import locked_home
        from sandfleet_workers.vm.process.child import kill_leftovers

        with suppress(HostError), locked_home(home):  # or they are those of a worker started by hand
            kill_leftovers(folders, 10)


def try_lock(file: IO[Any]) -> bool:
    import fcntl  # here, since clients on Windows load this module

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

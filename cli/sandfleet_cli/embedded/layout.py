"""The embedded fleet's files in its home, and what they say about it."""

import fcntl
import os
from pathlib import Path
from typing import IO, Any

import httpx

from sandfleet._embedded import api_socket, make_private_folder, socket_folder

# Every process of the fleet inherits this lock, so it is free exactly when all of them are gone.
ALIVE = "fleet.lock"
# Held while the fleet is being started or stopped.
CHANGING = "change.lock"
FLAGS = "flags.json"
LOG = "fleet.log"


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


def try_lock(file: IO[Any]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

"""The three processes of the embedded fleet, and the settings that tie them together."""

import os
import secrets
from pathlib import Path
from urllib.parse import quote

from sandfleet.models.local.embedded import socket_folder
from sandfleet_store.runtime.settings import Settings
from sandfleet_templates import system
from sandfleet_workers.host.capacity import free_disk, host_cpus

from . import layout

# So that a small machine can hold several jobs. Disks are sparse, and most jobs write little.
_OVERCOMMIT = 4
_LEAST_DISK = 16 * 1024
WORKER = "embedded"


def redis_socket(home: Path) -> Path:
    return socket_folder(home) / "redis.sock"


def redis_url(home: Path) -> str:
    return f"unix://{quote(os.fsencode(redis_socket(home)))}"


def staging_socket(home: Path) -> Path:
    """The server listens here. The socket moves to where clients look once the worker can take jobs."""
    return socket_folder(home) / "next.sock"


def redis_command(home: Path) -> list[str]:
    (home / layout.REDIS).mkdir(exist_ok=True)
    options = {
        "port": "0",
        "unixsocket": str(redis_socket(home)),
        "unixsocketperm": "600",
        "dir": str(home / layout.REDIS),
        "save": "",
        "appendonly": "yes",
        "appendfsync": "always",
        "loglevel": "warning",
        "set-proc-title": "no",
    }
    return [
        system.program("redis-server"),
        *(w for name, value in options.items() for w in (f"--{name}", value)),
    ]


def _fleet_key(home: Path) -> str:
    path = home / layout.KEY
    if not path.exists():
        with open(draft := path.with_suffix(".new"), "w") as file:
            file.write(secrets.token_hex(32))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    return path.read_text()


def backend_settings(home: Path) -> dict[str, str]:
    return {
        "redis_url": redis_url(home),
        "store_url": (home / layout.OBJECTS).as_uri(),
        "fleet_key": _fleet_key(home),
    }


def environment(settings: Settings) -> dict[str, str]:
    """These replace the user's own, which may describe a real fleet."""
    home = settings.home
    values = {
        **backend_settings(home),
        "listen": f"unix:{staging_socket(home)}",
        "worker_listen": f"unix:{socket_folder(home) / 'worker.sock'}",
        "name": WORKER,
        "replicas": 0,
        "require_jail": False,  # it uses the layers that work
        "quarantine_after": 0,  # there is no other worker to take its place
        "drain_suspends_all": True,  # so that `down` loses no work
        "cpus": settings.cpus or _OVERCOMMIT * host_cpus(),
        "disk": settings.disk or max(_OVERCOMMIT * free_disk(home), _LEAST_DISK),
        "log_format": "json",
    }
    return {**os.environ, **{f"SANDFLEET_{name.upper()}": str(value) for name, value in values.items()}}

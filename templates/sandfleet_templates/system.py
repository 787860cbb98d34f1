"""The system programs that Sandfleet needs, and the Debian or Ubuntu package of each."""

import os
import shutil
from collections.abc import Mapping

from sandfleet.errors import HostError

PROGRAMS: Mapping[str, str] = {
    "qemu-system-x86_64": "qemu-system-x86",
    "qemu-img": "qemu-utils",
    "redis-server": "redis-server",
    "mmdebstrap": "mmdebstrap",
    "newuidmap": "uidmap",
    "mke2fs": "e2fsprogs",
    "debugfs": "e2fsprogs",
    "lz4": "lz4",
}

# Debian leaves these off the PATH of ordinary users, though their programs need no privilege.
_SBIN = ("/usr/local/sbin", "/usr/sbin", "/sbin")


def search_path() -> str:
    """PATH, followed by the sbin folders."""
    return os.pathsep.join([os.environ.get("PATH") or os.defpath, *_SBIN])


def missing_packages() -> list[str]:
    """The packages that this host still has to install, by name."""
    path = search_path()
    return sorted({package for name, package in PROGRAMS.items() if not shutil.which(name, path=path)})


def program(name: str) -> str:
    """The full path of one of `PROGRAMS`."""
    package = PROGRAMS[name]
    if found := shutil.which(name, path=search_path()):
        return os.path.abspath(found)
    raise HostError(
        f"The program {name} is missing: run `sandfleet setup`, or install the system package {package}."
    )

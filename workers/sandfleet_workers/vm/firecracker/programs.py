"""Finds the operator's Firecracker and its jailer. All of this blocks."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from sandfleet.errors import HostError
from sandfleet_templates import system
from sandfleet_workers.guest.errors import printable

_OLDEST = (1, 16, 1)  # 1.16.0 can lose vsock, and so the agent, in a restore
_TIMEOUT = 60


class Program(NamedTuple):
    path: str
    version: str


def find_firecracker(setting: Path | None) -> Program:
    found = _ask("firecracker", setting or shutil.which("firecracker", path=system.search_path()))
    if tuple(map(int, re.findall(r"\d+", found.version)[:3])) < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise HostError(f"{found.path} is Firecracker {found.version}; install {oldest} or later")
    return found


def find_jailer(setting: Path | None, firecracker: Program) -> Program:
    """In a release, `jailer-v1.16.1-x86_64` lies beside `firecracker-v1.16.1-x86_64`."""
    path = Path(firecracker.path)
    name = path.name.replace("firecracker", "jailer") if "firecracker" in path.name else "jailer"
    beside = shutil.which(path.with_name(name))
    found = _ask("jailer", setting or beside or shutil.which("jailer", path=system.search_path()))
    if found.version != firecracker.version:
        raise HostError(
            f"{found.path} is version {found.version}; install the jailer of version {firecracker.version}"
        )
    return found


def _ask(name: str, path: Path | str | None) -> Program:
    remedy = (
        f"put `{name}` from a release of Firecracker on PATH, or set SANDFLEET_{name.upper()} to its path"
    )
    if not path:
        raise HostError(f"the program {name} is missing; {remedy}")
    try:
        done = subprocess.run(
            [path, "--version"], stdin=subprocess.DEVNULL, capture_output=True, env={}, timeout=_TIMEOUT
        )
    except OSError as error:
        raise HostError(f"cannot run {path}: {error.strerror}; {remedy}") from error
    except subprocess.TimeoutExpired as error:
        raise HostError(f"{path} does not tell its version; {remedy}") from error
    said = (done.stdout + done.stderr).decode(errors="replace").strip()
    if not (match := re.match(rf"{name.title()} v(\d+\.\d+\.\d+\S*)", said)):
        raise HostError(f"{path} is not {name}, as it says `{printable(said, 100)}`; {remedy}")
    return Program(os.path.realpath(path), match[1])

"""Write artifacts into a local folder. Their names and links come from an untrusted guest."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ._errors import HostError, SandfleetError
from ._results import Artifact

_FOLDER = os.O_RDONLY | os.O_DIRECTORY


@contextmanager
def _parent(root: Path, artifact: Artifact) -> Iterator[tuple[int, str]]:
    """Open the folder that holds `artifact` one step at a time, following no link below `root`."""
    *folders, name = parts = artifact.path.split("/")
    if {"", ".", ".."} & set(parts) or "\0" in artifact.path:
        raise SandfleetError(f"refusing the artifact {artifact.path!r}: its name leaves the target folder")
    try:
        root.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(root, _FOLDER)
        try:
            for folder in folders:
                inner = _enter(descriptor, folder)
                os.close(descriptor)
                descriptor = inner
            yield descriptor, name
        finally:
            os.close(descriptor)
    except OSError as error:
        raise HostError(f"cannot write the artifact {artifact.path!r} in {root}: {error.strerror}") from None


def _enter(parent: int, name: str) -> int:
    with suppress(FileExistsError):
        os.mkdir(name, dir_fd=parent)
    if stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode):
        raise OSError(0, f"{name!r} is a link there, and links are never followed")
    return os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=parent)


@contextmanager
def _replacing(parent: int, name: str) -> Iterator[str]:
    """A name to write under. Renaming it replaces an old link instead of writing through it."""
    draft = f".sandfleet-{secrets.token_hex(8)}"
    try:
        yield draft
        os.replace(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=parent)


@contextmanager
def new_file(root: Path, artifact: Artifact) -> Iterator[IO[bytes]]:
    """The file appears under its name only if the block ends without an error."""
    with _parent(root, artifact) as (parent, name), _replacing(parent, name) as draft:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
        with open(descriptor, "wb") as file:
            yield file
            os.fchmod(descriptor, artifact.mode & 0o777)


def make_link(root: Path, artifact: Artifact) -> None:
    if not artifact.target or "\0" in artifact.target:
        raise SandfleetError(f"refusing the artifact {artifact.path!r}: no link can have its target")
    with _parent(root, artifact) as (parent, name), _replacing(parent, name) as draft:
        os.symlink(artifact.target, draft, dir_fd=parent)


def make_folder(root: Path, artifact: Artifact) -> None:
    with _parent(root, artifact) as (parent, name):
        # The owner keeps full access, or what belongs inside could not be written.
        with suppress(FileExistsError):
            os.mkdir(name, artifact.mode & 0o777 | 0o700, dir_fd=parent)
        os.close(_enter(parent, name))

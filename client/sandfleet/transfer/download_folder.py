"""Write artifacts into a local folder. Their names and links come from an untrusted guest."""

import errno
import os
import re
import secrets
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from ..errors import HostError, Undelivered
from ..models.results import Artifact
from . import links
from .notices import left_out

_HOLDS_FOLDERS = hasattr(os, "O_NOFOLLOW") and os.open in os.supports_dir_fd
# These are faults of one name. Any other error, such as a full disk, would meet the rest as well.
_OF_ONE_NAME = {errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ}
# Windows reads these as a separator, a drive, a hidden stream, a device, or another file's name.
_NOT_ON_WINDOWS = re.compile(
    r'[\x00-\x1f<>:"\\|?*]|[. ]\Z|\A(CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(COM|LPT)[0-9¹²³]) *(\.|\Z)',
    re.IGNORECASE,
)


def _refusal(path: str, why: str) -> Undelivered:
    return Undelivered(f"refusing the artifact {path!r}: {why}")


def _check_names(path: str, names: Sequence[str]) -> None:
    for name in names:
        if sys.platform == "win32" and name not in (".", "..") and _NOT_ON_WINDOWS.search(name):
            raise _refusal(path, f"Windows allows no file named {name!r}; rename it in the guest")


class _OpenFolder(NamedTuple):
    """A folder to write in. Windows cannot hold one open, so there it is named by its path."""

    descriptor: int | None
    path: Path

    def name(self, name: str) -> str:
        return os.path.join(self.path, name) if self.descriptor is None else name

    def look(self, name: str) -> os.stat_result | None:
        with suppress(FileNotFoundError):
            return os.lstat(self.name(name), dir_fd=self.descriptor)
        return None

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)

    def enter(self, name: str, mode: int = 0o777) -> "_OpenFolder":
        with suppress(FileExistsError):
            os.mkdir(self.name(name), mode, dir_fd=self.descriptor)
        if (found := self.look(name)) and links.is_link(found):
            raise OSError(errno.ENOTDIR, f"{name!r} is a link there, and links are never followed")
        if found and not stat.S_ISDIR(found.st_mode):
            raise OSError(errno.ENOTDIR, f"{name!r} is a file there")
        descriptor = None
        if sys.platform != "win32" and self.descriptor is not None:
            descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=self.descriptor)
        return _OpenFolder(descriptor, self.path / name)


class DownloadFolder:
    """One download. What cannot be written is noted, so that `finish` raises after the rest has been."""

    def __init__(self, root: Path, *, outside_links: bool = False) -> None:
        self._root, self._outside_links = root, outside_links
        self._files: set[tuple[int, int]] = set()
        self._links: list[Artifact] = []
        self._written: set[str] = set()
        self._problems: list[str] = []

    @contextmanager
    def noting_refusals(self) -> Iterator[None]:
        try:
            yield
        except Undelivered as error:
            self._problems += error.undelivered

    @contextmanager
    def _parent(self, path: str) -> Iterator[tuple[_OpenFolder, str]]:
        """Enter the folder that holds `path` one step at a time, following no link below the root."""
        *folders, name = names = path.split("/")
        if {"", ".", ".."} & set(names) or "\0" in path:
            raise _refusal(path, "its name leaves the target folder")
        _check_names(path, names)
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            parent = _OpenFolder(os.open(self._root, os.O_RDONLY) if _HOLDS_FOLDERS else None, self._root)
            try:
                for folder in folders:
                    outer, parent = parent, parent.enter(folder)
                    outer.close()
                yield parent, name
            finally:
                parent.close()
        except OSError as error:
            kind = Undelivered if error.errno in _OF_ONE_NAME else HostError
            raise kind(f"cannot write the artifact {path!r} in {self._root}: {error.strerror}") from None

    @contextmanager
    def _replacing(self, path: str) -> Iterator[tuple[str, int | None]]:
        """A name to write under. Renaming it replaces an old link instead of writing through it."""
        with self._parent(path) as (parent, name):
            if (old := parent.look(name)) and old.st_ino and (old.st_dev, old.st_ino) in self._files:
                raise _refusal(path, "this file system takes its name for that of another artifact")
            draft, folder = parent.name(f".sandfleet-{secrets.token_hex(8)}"), parent.descriptor
            try:
                yield draft, folder
                os.replace(draft, parent.name(name), src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=folder)
            if new := parent.look(name):
                self._files.add((new.st_dev, new.st_ino))
        self._written.add(path)

    @contextmanager
    def new_file(self, artifact: Artifact) -> Iterator[IO[bytes]]:
        """The file appears under its name only if the block ends without an error."""
        with ExitStack() as stack:
            draft, folder = stack.enter_context(self._replacing(artifact.path))
            file = stack.enter_context(open(draft, "xb", opener=partial(os.open, mode=0o600, dir_fd=folder)))
            yield file
            if os.chmod in os.supports_fd and sys.platform != "win32":  # Windows has no modes
                os.chmod(file.fileno(), artifact.mode & 0o777)

    def add_folder(self, artifact: Artifact) -> None:
        with self.noting_refusals(), self._parent(artifact.path) as (parent, name):
            # The owner keeps full access, or what belongs inside could not be written.
            parent.enter(name, artifact.mode & 0o777 | 0o700).close()
            self._written.add(artifact.path)

    def add_link(self, artifact: Artifact) -> None:
        """It is made last, so that nothing is written below it, and all that it leads through is known."""
        with self.noting_refusals():
            if not artifact.target or "\0" in artifact.target:
                raise _refusal(artifact.path, "no link can have its target")
            with self._parent(artifact.path):
                self._links.append(artifact)

    def _make_link(self, path: str, target: str) -> None:
        if sys.platform == "win32":
            _check_names(path, target.split("/"))
        with self._replacing(path) as (draft, folder):
            try:
                os.symlink(target.replace("/", os.sep), draft, dir_fd=folder)
            except OSError as error:  # as on Windows outside developer mode, and on FAT
                raise _refusal(path, f"no link can be made here: {error.strerror}") from None

    def _leave_out(self, path: str, target: str) -> None:
        why = f"it is a link to {target!r}, which does not stay inside {self._root}"
        with self._parent(path) as (parent, name):
            if parent.look(name):
                raise _refusal(path, f"{why}; what is there under its name is older, so remove that")
        left_out(f"did not make {path!r}: {why}")

    def finish(self, order: Sequence[str] = (), missing: Sequence[str] = ()) -> list[Path]:
        """Make the links. Returns those of the paths in `order` that were written."""
        targets = {link.path: link.target or "" for link in self._links}
        leaving = set() if self._outside_links else links.leaving(self._root, targets)
        for path, target in targets.items():
            with self.noting_refusals():
                (self._leave_out if path in leaving else self._make_link)(path, target)
        written = [self._root / path for path in order if path in self._written]
        if problems := [*missing, *self._problems]:
            raise Undelivered.of(problems, written)
        return written

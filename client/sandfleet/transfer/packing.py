"""Read a local input into the bytes that are uploaded."""

import hashlib
import io
import os
import stat
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ..errors import HostError, InvalidRequest, TooLarge
from . import checkout, git_config
from .history import GitPack
from .notices import left_out_once


@dataclass(frozen=True)
class LocalInput:
    """Bytes, a file or a folder on the caller's side, and the entry of the job that will name its upload."""

    name: str
    content: bytes | Path | IO[bytes] | GitPack
    entry: dict[str, Any]
    names: tuple[str, ...] | None = None  # a part of a checkout has only these of the folder's files
    dated: bool = True  # a folder's files keep their times
    without: frozenset[Path] = frozenset()  # real paths that a folder leaves out


@dataclass(frozen=True)
class Packed:
    file: IO[bytes]
    size: int
    sha256: str


def pack(local: LocalInput, limit: int, stack: ExitStack) -> Packed:
    """Give the upload's bytes and their hash. Files are copied, so that they cannot change on the way."""
    if isinstance(local.content, bytes):
        _check_size(local, len(local.content), limit)
        digest = hashlib.sha256(local.content).hexdigest()
        return Packed(io.BytesIO(local.content), len(local.content), digest)
    try:
        spool = _Spool(local, limit, stack.enter_context(tempfile.TemporaryFile(buffering=0)))  # noqa: SIM115
        if isinstance(local.content, GitPack):
            local.content.write(spool)
        elif not isinstance(local.content, Path):
            spool.copy(local.content)
        elif local.names:
            _write_checkout(local.content, local.names, spool)
        elif local.content.is_dir():
            _write_folder(local.content.resolve(), local, spool)
        else:
            _check_size(local, local.content.stat().st_size, limit)
            with local.content.open("rb") as file:
                spool.copy(file)
    except OSError as error:
        what = error.filename or "it"
        raise InvalidRequest(f"{local.name}: cannot read {what}: {error.strerror or error}") from None
    return Packed(spool.file, spool.size, spool.hash.hexdigest())


def _check_size(local: LocalInput, size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(f"{local.name} is larger than the server's upload limit of {limit >> 20} MiB")


class _Spool:
    def __init__(self, local: LocalInput, limit: int, file: IO[bytes]) -> None:
        self._local, self._limit = local, limit
        self.file, self.size, self.hash = file, 0, hashlib.sha256()

    def write(self, data: bytes) -> None:
        self.size += len(data)
        _check_size(self._local, self.size, self._limit)
        self.hash.update(data)
        try:
            while data:
                data = data[self.file.write(data) :]
        except OSError as error:
            raise HostError(
                f"cannot pack {self._local.name} in {tempfile.gettempdir()}: {error.strerror}; see TMPDIR"
            ) from None

    def copy(self, source: IO[bytes]) -> None:
        while chunk := source.read(1024 * 1024):
            self.write(chunk)


def _walk(folder: Path, without: frozenset[Path]) -> Iterator[Path]:
    for path in sorted(set(folder.iterdir()) - without):
        yield path
        if path.is_dir() and not path.is_symlink():
            yield from _walk(path, without)


def _write_folder(folder: Path, local: LocalInput, spool: Any) -> None:
    """The same tree gives the same bytes, so an unchanged folder is not sent again."""
    with tarfile.open(fileobj=spool, mode="w|", bufsize=256 * 1024) as tar:
        for path in _walk(folder, local.without):
            add_entry(tar, path, path.relative_to(folder).as_posix(), dated=local.dated)


def add_entry(
    tar: tarfile.TarFile, path: Path, name: str, *, dated: bool = True, owned: bool = False
) -> None:
    """One entry of a folder that goes to a guest, without a repository's credentials."""
    member = tar.gettarinfo(path, name)
    if member is None or member.isdev():  # sockets, FIFOs and devices mean nothing in another machine
        left_out_once(f"did not send {path}: it is a socket, a FIFO or a device")
        return
    if not owned:
        member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mtime = int(member.mtime) if dated else checkout.NO_TIME
    member.linkname = member.linkname.replace(os.sep, "/")
    if not member.isreg():
        tar.addfile(member)
    elif git_config.is_config(path):
        clean = git_config.without_credentials(config := path.read_bytes())
        if clean != config:
            left_out_once(f"did not send the credentials in {path}")
        member.size = len(clean)
        tar.addfile(member, io.BytesIO(clean))
    else:
        with path.open("rb") as file:
            tar.addfile(member, file)


def _write_checkout(folder: Path, names: tuple[str, ...], spool: Any) -> None:
    """Holds only what git itself keeps of a file, so every clone gives the same bytes."""
    indexed = checkout.executables(folder) if sys.platform == "win32" else None  # its files have no modes
    with tarfile.open(fileobj=spool, mode="w|", bufsize=256 * 1024) as tar:
        for name in names:
            about, member = (path := folder / name).lstat(), tarfile.TarInfo(name)
            executable = about.st_mode & stat.S_IXUSR if indexed is None else name in indexed
            member.mtime, member.mode = checkout.NO_TIME, 0o755 if executable else 0o644
            if stat.S_ISREG(about.st_mode):
                member.size = about.st_size
                with path.open("rb") as file:
                    tar.addfile(member, file)
                continue
            if stat.S_ISLNK(about.st_mode):
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path).replace(os.sep, "/")
            else:
                member.type = tarfile.DIRTYPE
            tar.addfile(member)

"""Objects as files beneath one folder, which several processes may share."""

import errno
import os
import stat
import tempfile
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from threading import Event
from typing import BinaryIO

from sandfleet.errors import Conflict, Forbidden, HostError, NotFound
from sandfleet_store.objects.backend import CHUNK, ObjectInfo, raise_if_cancelled, verified
from sandfleet_store.objects.keys import UPLOADS

_PAGE = 1000
_MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_RENAME_TRIES = 100


class FolderBackend:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._uploads = root / UPLOADS

    def put(self, key: str, source: BinaryIO, sha256: str | None, stop: Event) -> None:
        with self._translated_errors():
            _make_private_folders(self._uploads, durable=True)
            descriptor, temporary = tempfile.mkstemp(dir=self._uploads)
            try:
                with open(descriptor, "wb") as file:
                    chunks = iter(lambda: source.read(CHUNK), b"")
                    for chunk in verified(chunks, f"the file for {key}", sha256):
                        raise_if_cancelled(stop)
                        file.write(chunk)
                    file.flush()
                    os.fsync(descriptor)
                raise_if_cancelled(stop)
                self._publish(temporary, key)
            except BaseException:
                Path(temporary).unlink(missing_ok=True)
                raise

    def read(self, key: str, offset: int, sha256: str | None) -> Generator[bytes, None, None]:
        with self._translated_errors(), self._open(key) as file:
            file.seek(min(offset, os.fstat(file.fileno()).st_size))
            yield from verified(iter(lambda: file.read(CHUNK), b""), str(self._root / key), sha256)

    def read_range(self, key: str, offset: int, size: int) -> bytes:
        with self._translated_errors(), self._open(key) as file:
            left = max(os.fstat(file.fileno()).st_size - offset, 0)
            return os.pread(file.fileno(), min(size, left), offset)

    def stat(self, key: str) -> ObjectInfo | None:
        with self._translated_errors(), suppress(*_MISSING):
            status = (self._root / key).stat()
            if stat.S_ISREG(status.st_mode):
                return ObjectInfo(key, status.st_size, status.st_mtime)
        return None

    def scan(self, prefix: str) -> Generator[list[ObjectInfo], None, None]:
        with self._translated_errors():
            found = (
                info for key, is_folder in self._walk(prefix) if not is_folder and (info := self.stat(key))
            )
            while page := list(islice(found, _PAGE)):
                yield page

    def delete(self, key: str) -> None:
        with self._translated_errors():
            with suppress(*_MISSING):
                (self._root / key).unlink()
            self._prune(key)

    def delete_prefix(self, prefix: str) -> None:
        with self._translated_errors():
            for key, is_folder in self._walk(prefix):
                if is_folder:
                    with suppress(OSError):  # somebody has just put an object there
                        (self._root / key).rmdir()
                else:
                    (self._root / key).unlink(missing_ok=True)
            self._prune(prefix)

    def abort_uploads(self, before: float) -> int:
        removed = 0
        with self._translated_errors():
            for temporary in _entries(self._uploads):
                with suppress(FileNotFoundError):
                    if temporary.stat().st_mtime < before:
                        os.unlink(temporary)
                        removed += 1
        return removed

    def _open(self, key: str) -> BinaryIO:
        try:
            return (self._root / key).open("rb", buffering=0)
        except _MISSING:
            raise NotFound(f"There is no object {key} in {self._root}.") from None

    def _publish(self, temporary: str, key: str) -> None:
        path = self._root / key
        for tries_left in reversed(range(_RENAME_TRIES)):
            try:
                _make_private_folders(path.parent)
                os.replace(temporary, path)
                break
            except FileNotFoundError:  # a delete pruned the new folder while it was still empty
                if not tries_left:
                    raise
            except (IsADirectoryError, NotADirectoryError) as error:
                raise Conflict(f"Cannot store {key}: one key cannot be the folder of another.") from error
        # Every level, as another writer may have made one of them and not yet synced it.
        for parent in Path(key).parents:
            with suppress(FileNotFoundError):
                flush(self._root / parent)

    def _walk(self, prefix: str) -> Iterator[tuple[str, bool]]:
        """Yield each key under a prefix and whether it is a folder, a folder after its contents."""
        folder, slash, start = prefix.rpartition("/")
        for entry in _entries(self._root / folder):
            key = folder + slash + entry.name
            if entry.name.startswith(start) and key != UPLOADS:
                is_folder = entry.is_dir(follow_symlinks=False)
                if is_folder:
                    yield from self._walk(key + "/")
                yield key, is_folder

    def _prune(self, key: str) -> None:
        """Remove the folders above a key, up to the first that is in use."""
        while key := key.rpartition("/")[0]:
            try:
                (self._root / key).rmdir()
            except FileNotFoundError:
                continue
            except OSError:
                return

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            raise Forbidden(
                f"Access to the object store in {self._root} is denied ({error}). "
                "Run Sandfleet as the folder's owner."
            ) from error
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise HostError(
                    f"The disk that holds the object store in {self._root} is full. Free some space there."
                ) from error
            raise HostError(f"Cannot use the object store in {self._root}: {error}.") from error


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except _MISSING:
        return []


def _make_private_folders(folder: Path, *, durable: bool = False) -> None:
    # Path.mkdir(parents=True) would give the mode to the last folder only.
    if folder.is_dir():
        return
    _make_private_folders(folder.parent, durable=durable)
    with suppress(FileExistsError):
        folder.mkdir(0o700)
    if durable:
        flush(folder.parent)


def flush(path: Path) -> None:
    """Of a file or a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

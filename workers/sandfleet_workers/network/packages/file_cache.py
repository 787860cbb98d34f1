"""Files by key on a bounded disk, of which the least recently used go first.

A file is its content, then its facts as JSON, then their length. So one rename publishes it all.
"""

import hashlib
import json
import os
import shutil
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path
from typing import BinaryIO, Self

from .errors import PackageUnavailable

FORMAT = "v2"
CHUNK = 256 * 1024
_LEAST = 16 * 1024  # what any file counts for, which also bounds their number


@dataclass
class CachedFile:
    """It stays readable when it is evicted or replaced."""

    file: BinaryIO
    size: int
    facts: dict[str, str]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def read(self) -> bytes:
        return os.pread(self.file.fileno(), self.size, 0)

    def lines(self) -> Iterator[bytes]:
        """For content that ends in a line break."""
        self.file.seek(0)
        left = self.size
        while left > 0 and (line := self.file.readline(left)):
            left -= len(line)
            yield line


class CachedContent(BufferedIOBase):
    """The content of a stored file, without what follows it, and at a position of its own."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._descriptor, self._size, self._offset = file.fileno(), size, 0

    def read(self, size: int | None = -1, /) -> bytes:
        left = max(self._size - self._offset, 0)
        data = os.pread(self._descriptor, left if size is None or size < 0 else min(size, left), self._offset)
        self._offset += len(data)
        return data

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._offset = max((0, self._offset, self._size)[whence] + offset, 0)
        return self._offset


class FileCache:
    """Its methods wait on the disk, and any thread may call them. `load` comes first."""

    def __init__(self, folder: Path, budget: int) -> None:
        self._folder = folder / FORMAT
        self._budget = budget
        self._lock = threading.Lock()
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._kept = 0
        self._drafted = 0

    def load(self) -> None:
        self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)
        for other in self._folder.parent.glob("v[0-9]*"):
            if other != self._folder:
                shutil.rmtree(other, ignore_errors=True)
        found = []
        for path in self._folder.iterdir():
            if path.name.startswith("draft-"):
                path.unlink()
            else:
                status = path.stat()
                found.append((status.st_mtime_ns, path.name, max(status.st_size, _LEAST)))
        with self._lock:
            self._sizes = OrderedDict((name, size) for _, name, size in sorted(found))
            self._kept = sum(self._sizes.values())
            self._evict()

    def open(self, key: str) -> CachedFile | None:
        name = _name(key)
        with self._lock:
            if name not in self._sizes:
                return None
            self._sizes.move_to_end(name)
            try:
                stored = _open(self._folder / name)
            except (FileNotFoundError, ValueError):
                self._remove(name)
                return None
        with suppress(OSError):
            os.utime(stored.file.fileno())  # the order of use outlives a restart
        return stored

    def require(self, key: str) -> CachedFile:
        """For an index that was just written."""
        if found := self.open(key):
            return found
        raise PackageUnavailable("the cache is too small to keep an index; raise SANDFLEET_PACKAGE_CACHE")

    def remove(self, key: str) -> None:
        with self._lock:
            self._remove(_name(key))

    def draft(self) -> "CacheDraft":
        return CacheDraft(self, self._folder)

    def _reserve(self, size: int) -> None:
        with self._lock:
            if size > 0 and self._drafted + size > self._budget:
                raise PackageUnavailable(
                    "downloads in progress fill the cache; raise SANDFLEET_PACKAGE_CACHE"
                )
            self._drafted += size
            self._evict()

    def _publish(self, path: Path, key: str, size: int) -> None:
        name = _name(key)
        with self._lock:
            path.replace(self._folder / name)
            self._drafted -= size
            self._kept += size - self._sizes.pop(name, 0)
            self._sizes[name] = size

    def _evict(self) -> None:
        while self._sizes and self._kept + self._drafted > self._budget:
            self._remove(next(iter(self._sizes)))

    def _remove(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)
        self._kept -= self._sizes.pop(name, 0)


class CacheDraft:
    """A file being written, which counts against the budget. Unless it is kept, `close` removes it."""

    def __init__(self, store: FileCache, folder: Path) -> None:
        self._store = store
        descriptor, path = tempfile.mkstemp(prefix="draft-", dir=folder)
        self._path = Path(path)
        self._reserved = 0
        self.file: BinaryIO = os.fdopen(descriptor, "w+b")
        self.size = 0

    def close(self) -> None:
        with suppress(OSError):  # on a full disk, what is still buffered
            self.file.close()
        self._path.unlink(missing_ok=True)
        self._store._reserve(-self._reserved)

    def write(self, data: bytes) -> None:
        if (more := max(self.size + len(data), _LEAST) - self._reserved) > 0:
            self._store._reserve(more)
            self._reserved += more
        self.file.write(data)
        self.size += len(data)

    def keep(self, key: str, facts: dict[str, str]) -> None:
        trailer = json.dumps({"size": self.size, "facts": facts}).encode()
        self.write(trailer + len(trailer).to_bytes(4))
        self.file.flush()
        os.fsync(self.file.fileno())  # or a power cut could leave a verified name on other bytes
        self._store._publish(self._path, key, self._reserved)
        self._reserved = 0


def _name(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _open(path: Path) -> CachedFile:
    file = path.open("rb")
    try:
        end = os.fstat(file.fileno()).st_size - 4
        length = int.from_bytes(os.pread(file.fileno(), 4, max(end, 0)))
        if length > min(end, CHUNK):
            raise ValueError("it has no trailer")
        match json.loads(os.pread(file.fileno(), length, end - length)):
            case {"size": int(size), "facts": dict(facts)} if size == end - length:
                return CachedFile(file, size, facts)
        raise ValueError("it is not whole")
    except BaseException:
        file.close()
        raise

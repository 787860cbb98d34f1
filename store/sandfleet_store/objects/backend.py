"""What each kind of storage provides. Every method blocks: `ObjectStore` calls them in threads."""

import hashlib
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import BinaryIO, Literal, Protocol

from sandfleet.errors import HostError, SandfleetError

CHUNK = 1 << 20

Addressing = Literal["auto", "path", "virtual"]


class Corrupt(SandfleetError):
    """An object's bytes are not those that were stored, or not those that were promised."""

    code = "corrupt"


class UploadCancelled(Exception):
    """Ends an upload whose caller has been cancelled."""


@dataclass(frozen=True, slots=True)
class ObjectInfo:
    key: str
    size: int
    modified: float
    etag: str | None = None


class ObjectBackend(Protocol):
    def put(self, key: str, source: BinaryIO, sha256: str | None, stop: Event) -> None:
        """Store all of a seekable `source` or nothing. Give up soon after `stop` is set."""

    def read(self, key: str, offset: int, sha256: str | None) -> Generator[bytes, None, None]:
        """Yield the bytes from `offset` on. `sha256` comes only with offset 0."""

    def read_range(self, key: str, offset: int, size: int) -> bytes:
        """Fewer bytes where the object ends."""

    def stat(self, key: str) -> ObjectInfo | None: ...

    def scan(self, prefix: str) -> Generator[list[ObjectInfo], None, None]:
        """Yield the objects whose keys start with `prefix`, a page at a time."""

    def delete(self, key: str) -> None: ...

    def delete_prefix(self, prefix: str) -> None: ...

    def abort_uploads(self, before: float) -> int:
        """Remove unfinished uploads that date from before this Unix time, and count them."""


def raise_if_cancelled(stop: Event) -> None:
    if stop.is_set():
        raise UploadCancelled


def open_source(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise HostError(f"Cannot read {path} to store it: {error.strerror}.") from error


def require_digest(what: str, actual: str, expected: str | None) -> None:
    if expected is not None and actual != expected.lower():
        raise Corrupt(f"The bytes of {what} have SHA-256 {actual}, but should have {expected}.")


def verified(chunks: Iterable[bytes], what: str, sha256: str | None) -> Generator[bytes, None, None]:
    """Pass chunks on one step late, so that nobody ever receives the whole of a damaged object."""
    if sha256 is None:
        yield from chunks
        return
    digest = hashlib.sha256()
    held = b""
    for chunk in chunks:
        digest.update(chunk)
        if held:
            yield held
        held = chunk
    require_digest(what, digest.hexdigest(), sha256)
    if held:
        yield held

"""The files of an image by name, and the checks of their digests."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from ...errors import InvalidRequest, TooLarge

DOCUMENT_LIMIT = 4 << 20  # as in registries


class ImageFile(Protocol):
    size: int

    def read(self, size: int = -1, /) -> bytes: ...


ImageFiles = Callable[[str], ImageFile | None]
"""Opens one of an image's files by name."""


def blob_name(digest: str) -> str:
    return "blobs/" + digest.replace(":", "/")


def require(files: ImageFiles, name: str) -> ImageFile:
    if (file := files(name)) is None:
        raise InvalidRequest(f"The image is incomplete: it lacks {name!r:.200}. Save or copy it again.")
    return file


def check_digest(what: str, found: str, expected: str) -> None:
    if found != expected:
        raise InvalidRequest(
            f"{what} is damaged: its digest is {found}, not {expected}. Get the image again."
        )


def document(files: ImageFiles, name: str, digest: str | None = None) -> bytes:
    file, what = require(files, name), f"The image's {name!r:.200}"
    if file.size > DOCUMENT_LIMIT:
        raise TooLarge(f"{what} is larger than the limit of {DOCUMENT_LIMIT >> 20} MiB.")
    data = file.read(file.size)
    if digest:
        algorithm = digest.partition(":")[0]
        check_digest(what, f"{algorithm}:{hashlib.new(algorithm, data).hexdigest()}", digest)
    return data


class _FileInFolder:
    """It is open only during a read, since an image may have hundreds."""

    def __init__(self, path: Path) -> None:
        self._path, self._position, self.size = path, 0, path.stat().st_size

    def read(self, size: int = -1) -> bytes:
        with self._path.open("rb") as file:
            file.seek(self._position)
            data = file.read(size)
        self._position += len(data)
        return data


def in_folder(folder: Path) -> ImageFiles:
    """Only for OCI layouts, where each name is fixed or made from a checked digest."""
    if not (folder / "index.json").is_file():
        raise InvalidRequest(
            f"The folder {folder} is not an OCI layout: it has no index.json. "
            "To import a root file system, pack it with tar first."
        )
    return lambda name: (
        _FileInFolder(folder / name) if name != "manifest.json" and (folder / name).is_file() else None
    )

"""The files of an image, in a folder or in an archive, and their digests."""

import hashlib
import os
import stat
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from sandfleet.errors import InvalidRequest, TooLarge
from sandfleet_templates.rootfs.budget import Budget
from sandfleet_templates.rootfs.compression import Decompressed
from sandfleet_templates.rootfs.nodes import Names, split
from sandfleet_templates.rootfs.tar import Readable, Section, chunks, members, read_fully
from sandfleet_templates.rootfs.unpack import unpack

Files = Callable[[str], Section | None]
"""Opens one of an image's files by name."""

_DOCUMENT_LIMIT = 4 << 20  # as in registries
_MOST_FILES = 20_000
_SYSTEM_FOLDERS = {b"bin", b"boot", b"dev", b"etc", b"lib", b"sbin", b"usr", b"var"}


class Hashed:
    """Passes a stream on, and hashes it with the algorithm of the digest `like`."""

    def __init__(self, stream: Readable, budget: Budget, like: str = "sha256:") -> None:
        self._stream, self._budget = stream, budget
        self._hash = hashlib.new(like.partition(":")[0])

    def read(self, size: int) -> bytes:
        self._budget.check()
        data = self._stream.read(size)
        self._hash.update(data)
        return data

    def digest(self, *, at_most: int | None = None) -> str:
        """Reads to the end first, which may be `at_most` bytes away."""
        left = 0
        for chunk in chunks(self):
            if at_most is not None and (left := left + len(chunk)) > at_most:
                raise InvalidRequest(f"An archive goes on for more than {at_most >> 20} MiB after its end.")
        return f"{self._hash.name}:{self._hash.hexdigest()}"


def blob_name(digest: str) -> str:
    return "blobs/" + digest.replace(":", "/")


def require(files: Files, name: str) -> Section:
    if (file := files(name)) is None:
        raise InvalidRequest(f"The image is incomplete: it lacks {name!r:.200}. Save or copy it again.")
    return file


def check(what: str, found: str, expected: str) -> None:
    if found != expected:
        raise InvalidRequest(
            f"{what} is damaged: its digest is {found}, not {expected}. Get the image again."
        )


def document(files: Files, name: str, digest: str | None = None) -> bytes:
    file = require(files, name)
    if file.size > _DOCUMENT_LIMIT:
        raise TooLarge(f"The image's {name!r:.200} is larger than the limit of {_DOCUMENT_LIMIT >> 20} MiB.")
    data = read_fully(file, file.size)
    if digest:
        algorithm = digest.partition(":")[0]
        check(f"The image's {name!r:.200}", f"{algorithm}:{hashlib.new(algorithm, data).hexdigest()}", digest)
    return data


def in_folder(folder: Path, stack: ExitStack) -> Files:
    """Only for OCI layouts, where each name is fixed or made from a checked digest."""
    if not (folder / "index.json").is_file():
        raise InvalidRequest(
            f"The folder {folder} is not an OCI layout: it has no index.json. "
            "To import a root file system, pack it with tar first."
        )
    opened: dict[str, IO[bytes]] = {}

    def find(name: str) -> Section | None:
        if name == "manifest.json" or not (folder / name).is_file():
            return None
        if name not in opened:
            opened[name] = stack.enter_context((folder / name).open("rb"))
        return Section(opened[name], 0, os.fstat(opened[name].fileno()).st_size)

    return find


class _NoImage(Exception):
    pass


class _Copied:
    def __init__(self, stream: Readable, copy: IO[bytes]) -> None:
        self._stream, self._copy = stream, copy

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._copy.write(data)
        return data


def in_archive(path: Path, scratch: Path, budget: Budget, stack: ExitStack) -> Files | None:
    """None if the archive holds no image, and so is a root file system."""
    file: IO[bytes] = stack.enter_context(path.open("rb"))
    plain = Decompressed(file, "The archive")
    stream: Readable = plain
    if plain.compressed:  # layers are needed in the manifest's order, and that may come last
        file = stack.enter_context(tempfile.TemporaryFile(dir=scratch))  # noqa: SIM115
        stream = _Copied(plain, file)

    def entries() -> Iterator[tuple[tarfile.TarInfo, Iterator[bytes]]]:
        for count, (info, content) in enumerate(members(stream, budget, "The archive")):
            if count > _MOST_FILES or info.issparse() or _SYSTEM_FOLDERS.intersection(split(info.name)[:1]):
                raise _NoImage
            yield info, content

    names = Names(budget)
    try:
        unpack(entries(), names, lambda info, content: info.offset_data, budget)
    except _NoImage:
        return None
    file.flush()
    tops = list(names.root.children or ())
    top = tops if len(tops) == 1 and names.find([*tops, b"oci-layout"]) else []  # packed with its folder

    def find(name: str) -> Section | None:
        node = names.find([*top, *split(name)])
        return Section(file, node.start, node.size) if node and stat.S_ISREG(node.mode) else None

    if find("index.json") and (find("oci-layout") or names.find([b"blobs"])):
        return find
    if (saved := find("manifest.json")) and b'"Layers"' in saved.read(_DOCUMENT_LIMIT):
        return find
    if find("repositories") and any(names.find([name, b"layer.tar"]) for name in tops):
        raise InvalidRequest("The archive is in the format of Docker before 1.10. Load and save it again.")
    return None

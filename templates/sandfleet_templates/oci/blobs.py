"""The files of an image, in an archive, and their digests."""

import hashlib
import stat
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from sandfleet.errors import InvalidRequest
from sandfleet.models.oci.files import DOCUMENT_LIMIT, ImageFiles
from sandfleet_templates.rootfs.budget import Budget
from sandfleet_templates.rootfs.compression import Decompressed
from sandfleet_templates.rootfs.nodes import Names, split
from sandfleet_templates.rootfs.tar import Readable, Section, chunks, members
from sandfleet_templates.rootfs.unpack import unpack

_MAX_FILES = 20_000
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


class _NoImage(Exception):
    pass


class _Copied:
    def __init__(self, stream: Readable, copy: IO[bytes]) -> None:
        self._stream, self._copy = stream, copy

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._copy.write(data)
        return data


def in_archive(path: Path, scratch: Path, budget: Budget, stack: ExitStack) -> ImageFiles | None:
    """None if the archive holds no image, and so is a root file system."""
    file: IO[bytes] = stack.enter_context(path.open("rb"))
    plain = Decompressed(file, "The archive")
    stream: Readable = plain
    if plain.compressed:  # layers are needed in the manifest's order, and that may come last
        file = stack.enter_context(tempfile.TemporaryFile(dir=scratch))  # noqa: SIM115
        stream = _Copied(plain, file)

    def entries() -> Iterator[tuple[tarfile.TarInfo, Iterator[bytes]]]:
        for count, (info, content) in enumerate(members(stream, budget, "The archive")):
            if count > _MAX_FILES or info.issparse() or _SYSTEM_FOLDERS.intersection(split(info.name)[:1]):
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
    if (saved := find("manifest.json")) and b'"Layers"' in saved.read(DOCUMENT_LIMIT):
        return find
    if find("repositories") and any(names.find([name, b"layer.tar"]) for name in tops):
        raise InvalidRequest("The archive is in the format of Docker before 1.10. Load and save it again.")
    return None

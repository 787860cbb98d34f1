"""Tar streams, read once and in bounded memory. Alone, `tarfile` takes damage for the end."""

import os
import re
import tarfile
from collections.abc import Iterator
from typing import IO, Protocol, cast

from sandfleet.errors import InvalidRequest
from sandfleet_templates.rootfs.budget import Budget

CHUNK = 1 << 20
_HEADER_LIMIT = 1 << 20
_LONG_NUMBER = re.compile(rb"(?<!\d)\d{300}")  # takes quadratic time in tarfile before Python 3.11.10
_DAMAGE = (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError)


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def read_fully(stream: Readable, size: int) -> bytes:
    """Fewer than `size` bytes only at the stream's end."""
    parts = []
    while size > 0 and (part := stream.read(size)):
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


class _Forward:
    """A stream as the file that tarfile expects, which only seeks ahead."""

    def __init__(self, stream: Readable, budget: Budget) -> None:
        self._stream, self._budget = stream, budget
        self._position = 0
        self.allowance: int | None = _HEADER_LIMIT  # None while content is read
        self.last = b""

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise ValueError("an entry points backwards")
        while position > self._position and self.read(min(position - self._position, CHUNK)):
            pass

    def read(self, size: int) -> bytes:
        self._budget.check()
        if self.allowance is not None:
            if not 0 <= size <= self.allowance:
                raise ValueError("a header is larger than 1 MiB")
            self.allowance -= size
            self._budget.work(size)
        self.last = read_fully(self._stream, size)
        self._position += len(self.last)
        if self.allowance is not None and size > tarfile.BLOCKSIZE and _LONG_NUMBER.search(self.last):
            raise ValueError("a header holds an endless number")
        return self.last


def members(
    stream: Readable, budget: Budget, what: str, *, needs_end: bool = True
) -> Iterator[tuple[tarfile.TarInfo, Iterator[bytes]]]:
    """Each entry with its content. Some image tools omit the end mark, which `needs_end` demands."""
    file = _Forward(stream, budget)

    def damaged(cause: object) -> InvalidRequest:
        return InvalidRequest(f"{what} is truncated, damaged or not a tar archive ({cause}). Make it again.")

    def content(info: tarfile.TarInfo) -> Iterator[bytes]:
        try:
            for chunk in chunks(cast(IO[bytes], archive.extractfile(info))):
                budget.check()
                yield chunk
        except _DAMAGE as error:
            raise damaged(f"{error} in {info.name!r:.200}") from None

    try:
        archive = tarfile.TarFile(fileobj=cast(IO[bytes], file), encoding="utf-8", errors="surrogateescape")
        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            if info.size < 0 or len(archive.pax_headers) > 64:
                raise ValueError("a header makes no sense")
            budget.entry()
            if info.isreg() or info.type not in tarfile.SUPPORTED_TYPES:
                budget.content(max(info.size, archive.offset - info.offset_data - tarfile.BLOCKSIZE))
            file.allowance = None
            yield info, content(info)
            file.seek(archive.offset)
            if file.tell() < archive.offset:
                if needs_end or file.tell() < info.offset_data + info.size:
                    raise ValueError(f"it ends in {info.name!r:.200}")
                return
            file.allowance = _HEADER_LIMIT
    except _DAMAGE as error:
        if needs_end or file.tell():
            raise damaged(error) from None
        return
    if file.last != bytes(tarfile.BLOCKSIZE) and (file.last or needs_end):
        raise damaged(f"no entry and no end mark at byte {archive.offset}")


def chunks(stream: Readable) -> Iterator[bytes]:
    while chunk := stream.read(CHUNK):
        yield chunk


class Section:
    """A part of an open file, with a position of its own."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file, self._position, self._end = file, start, start + size
        self.size = size

    def read(self, size: int = -1) -> bytes:
        left = self._end - self._position
        data = os.pread(self._file.fileno(), left if size < 0 else min(size, left), self._position)
        self._position += len(data)
        return data

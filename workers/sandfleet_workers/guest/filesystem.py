"""What a guest answers to a file operation: JSON lines, each checked and bounded here."""

import json
import posixpath
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import BaseModel, Field, field_validator

from sandfleet.models.guest.files import FileEntry, FileEvent, FileMatch, FileName, FilePath
from sandfleet_workers.guest.call import GuestCall
from sandfleet_workers.guest.errors import GuestError, printable
from sandfleet_workers.guest.files import receive_content

_LONGEST_LINE = 160 * 1024  # four paths and the extended attributes, with six bytes for each of theirs
_LARGEST_BATCH = 1024 * 1024
_ESCAPED = 12  # the most bytes of one character
_EARLIEST, _LATEST = -(2**31), 2**37

_Number = Annotated[int, Field(ge=0, lt=10**18)]
Mark = tuple[FilePath, _Number, _Number]  # from where an operation can go on: a path, an offset and a line


class FileRefusal(GuestError):
    def __init__(self, code: str, cause: str, path: str = "") -> None:
        """`code` is like ENOENT, or empty."""
        super().__init__(cause)
        self.code, self.path = code, path


class _Failure(BaseModel):
    code: str
    cause: str
    path: FileName = ""


class GuestMatch(FileMatch):
    cut: tuple[bool, bool]  # at its start, and at its end


class FileRecord(BaseModel):
    entry: FileEntry | None = None
    match: GuestMatch | None = None
    unreadable: FileName | None = None
    event: FileEvent | None = None
    mark: Mark | None = None
    error: _Failure | None = None
    size: int  # of its line

    @field_validator("entry", mode="before")
    @classmethod
    def _complete(cls, facts: Any) -> Any:
        modified = datetime.fromtimestamp(min(max(facts["modified"], _EARLIEST), _LATEST), UTC)
        return facts | {"name": posixpath.basename(facts["path"]), "modified_at": modified}


async def receive_records(call: GuestCall, margin: int) -> AsyncGenerator[FileRecord, None]:
    """`margin` is the characters that a match may have on each side."""
    rest = b""
    async for data in receive_content(call):
        *lines, rest = (rest + data).split(b"\n")
        if len(rest) > _LONGEST_LINE + 2 * _ESCAPED * margin:
            raise GuestError("the guest's answer has too long a line")
        for record in map(_parse, lines):
            if error := record.error:
                raise FileRefusal(error.code, printable(error.cause), error.path)
            yield record
    if rest:
        raise GuestError("the guest's answer is cut short")


async def receive_batch(call: GuestCall) -> list[FileRecord]:
    found, size = [], 0
    async with aclosing(receive_records(call, 0)) as records:
        async for record in records:
            if (size := size + record.size) > _LARGEST_BATCH:
                raise GuestError("the guest's answer is too long")
            found.append(record)
    return found


def _parse(line: bytes) -> FileRecord:
    try:
        return FileRecord.model_validate(json.loads(line) | {"size": len(line)})
    except (ValueError, TypeError, KeyError, RecursionError):
        raise GuestError("the guest's answer is malformed") from None

"""The files of a sandbox, as the server accepts and reports them."""

import json
import re
import secrets
from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from ..results import ResponseModel
from ..spec.fields import GuestPath, ServiceName, Short
from ..spec.validation import Count, RequestModel, SchemaHints, Text

MOST_ENTRIES = 10_000  # of a page
XATTR_BYTES = 4096  # of one file's names and values together
_ESCAPE = r"\x00([89a-f][0-9a-f])"
_ODD_BYTES = "A byte that is not UTF-8 is written as a NUL and two hex digits"


def _escaped(name: object) -> object:
    """Python holds such a byte as a surrogate, which neither a URL nor most readers of JSON can carry."""
    if not isinstance(name, str) or name.isascii():
        return name
    return re.sub("[\udc80-\udcff]", lambda byte: f"\0{ord(byte[0]) - 0xDC00:x}", name)


def _unescaped(name: str) -> str:
    if "\0" in name and "\0" in (name := re.sub(_ESCAPE, lambda byte: chr(0xDC00 + int(byte[1], 16)), name)):
        raise ValueError("contains a NUL character")
    return name


def readable(path: str) -> str:
    """For people, and for whatever stores only UTF-8."""
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")


_AS_BYTES = (
    AfterValidator(_unescaped),
    BeforeValidator(_escaped),
    PlainSerializer(_escaped, return_type=str),
    SchemaHints(pattern=r"^([^\x00]|\x00[89a-f][0-9a-f])*$"),
)
# In Python these are as `os.listdir` gives them.
FileName = Annotated[Text, *_AS_BYTES]
FilePath = Annotated[Text, Field(min_length=1, max_length=4096), *_AS_BYTES]
FileKind = Literal["file", "folder", "link", "other"]
Offset = Annotated[int, Field(ge=0, le=2**53)]
_Id = Annotated[int, Field(ge=0, lt=2**32)]
WATCHER_ID = r"^[A-Za-z0-9_-]{1,64}$"
_AsRoot = Annotated[
    bool, Field(description="Act with root's permissions. The folders that it makes still belong to `user`")
]


def _check_xattrs(text: str) -> str:
    try:
        given = json.loads(text)
        sizes = {name: (len(name.encode()), len(value.encode())) for name, value in given.items()}
    except (ValueError, AttributeError, RecursionError):
        raise ValueError("must be a JSON object whose values are text") from None
    for name, (size, _) in sizes.items():
        if not re.fullmatch(r"user\.[^\0]+", name) or size > 255:
            raise ValueError(f"{name!r:.80} must start with `user.`, and have at most 255 bytes")
    if sum(map(sum, sizes.values())) > XATTR_BYTES:
        raise ValueError(f"the names and values may have {XATTR_BYTES:,} bytes in all")
    return text


XattrsText = Annotated[str, Field(max_length=8 * XATTR_BYTES), AfterValidator(_check_xattrs)]


class UserQuery(RequestModel):
    user: Short | None = Field(None, description="A name or a number. Default: the sandbox's user")
    service: ServiceName | None = None


class FileQuery(RequestModel):
    path: FilePath = Field(description=f"A relative path starts at the sandbox's `cwd`. {_ODD_BYTES}")
    user: Short | None = Field(None, description="Whose permissions apply. Default: the sandbox's user")
    service: ServiceName | None = None


class PageQuery(FileQuery):
    limit: Count = Field(1000, ge=1, le=MOST_ENTRIES)
    cursor: str | None = Field(
        None, pattern=r"^([0-9]{1,18}\.){3}[A-Za-z0-9_-]*$", max_length=6000, description="A page's `next`"
    )


class ListQuery(PageQuery):
    depth: Count = Field(1, ge=1, le=2048, description="With 2 it also lists the folders in it, and so on")


class SearchQuery(PageQuery):
    pattern: Text = Field(min_length=1, max_length=4096, description="A regular expression, as in Python")
    glob: GuestPath | None = Field(
        None, description="Only files with such a name; or if it has a `/`, with such a path beneath `path`"
    )
    literal: bool = Field(False, description="`pattern` is plain text")
    ignore_case: bool = False


class _Watched(FileQuery):
    recursive: bool = Field(True, description="Also watch the folders beneath it")
    entries: bool = Field(False, description="Give each event the `entry` that is at its path")


class NewWatcher(_Watched):
    id: str = Field(
        default_factory=lambda: secrets.token_hex(8),
        pattern=WATCHER_ID,
        description="Choose one, and repeating the request is safe. Default: a random one",
    )


class TakeEvents(RequestModel):
    key: Short = Field(
        default_factory=lambda: secrets.token_hex(8),
        description="A repeat of the last request's key gets the same events. Default: a random one",
    )


class WatchQuery(_Watched):
    wait: float | None = Field(None, ge=0, le=86400, description="End this many seconds after `ready`")


class FileChange(FileQuery):
    id: Short = Field(
        default_factory=lambda: secrets.token_hex(8),
        description="Choose one, and repeating the request is safe. Default: a random one",
    )


class MakeFolder(FileChange):
    exist_ok: bool = Field(True, description="A folder that is there already is no conflict")
    as_root: _AsRoot = False


class Move(FileChange):
    target: FilePath = Field(description="Its new path, and not the folder that it goes into")
    as_root: _AsRoot = False


class Remove(FileChange):
    recursive: bool = Field(False, description="Also remove all that is in a folder")


class FileEntry(ResponseModel):
    """What is at a path. A link is described itself, and not followed."""

    name: FileName
    path: FileName = Field(description=f"Absolute. {_ODD_BYTES}")
    kind: FileKind
    size: int = Field(ge=0, lt=2**63)
    mode: int = Field(ge=0, le=0o7777)
    uid: _Id
    gid: _Id
    owner: FileName = Field(description="A name, or the number where the image has none")
    group: FileName
    modified_at: datetime
    target: FileName | None = Field(None, description="What a link points to")
    target_kind: FileKind | None = Field(None, description="What is there; null for a broken link")
    real_path: FileName | None = Field(None, description="Where a link leads in the end, unless it is broken")
    xattrs: dict[Text, Text] = Field({}, description="Its extended attributes whose names start with `user.`")
    unreadable: Text | None = Field(None, description="Why a folder's content is left out of the listing")


class SandboxUser(ResponseModel):
    """A user, as the sandbox's /etc/passwd has it."""

    name: FileName = Field(description="The number where the image has none")
    uid: _Id
    gid: _Id
    home: FileName
    cwd: FileName = Field(description="Where its commands and relative paths start")


class FilePage(ResponseModel):
    entries: list[FileEntry]
    next: str | None = Field(None, description="Pass as `cursor` for more; null on the last page")


class FileMatch(ResponseModel):
    """A line that a search has found."""

    path: FileName
    line: int = Field(ge=1, lt=2**63, description="Counted from 1")
    text: Text = Field(description="The line, or about 1,000 characters of it around the match")


class SearchPage(ResponseModel):
    matches: list[FileMatch]
    unreadable: list[FileName] = Field(description="Files and folders that could not be searched")
    next: str | None = Field(None, description="Read on while it is set, also after an empty page")


class FileEvent(ResponseModel):
    """A change that a watch has seen. Only HTTP shows `ready`, `alive` and `end`."""

    kind: Literal[
        "created", "modified", "attributes", "moved", "removed", "missed", "ready", "alive", "end"
    ] = Field(description="After `missed`, some changes were not seen, so list the folder again")
    path: FileName = ""
    is_folder: bool = False
    written: Literal["new", "replaced"] | None = Field(
        None, description="With `created`: the file came with its content, as from `write`"
    )
    entry: FileEntry | None = Field(None, description="With `entries`: what is at the path, if anything")
    error: str | None = Field(None, description="With `end`: why it cannot go on")


class WatcherStatus(ResponseModel):
    """A watch that keeps its events in the sandbox until they are taken."""

    id: str
    path: FileName = Field(description="Of its folder, absolute")
    events: list[FileEvent] = Field([], description="Those since the last request, oldest first")
    ended: bool = Field(False, description="No more will come, as after the folder is moved or removed")

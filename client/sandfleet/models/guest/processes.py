"""Commands, files and connections of a sandbox, as the server accepts and reports them."""

import secrets
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ..results import ResponseModel
from ..spec.fields import Command, Environment, GuestPath, ServiceName, Short, argv_of
from ..spec.validation import Count, Duration, RequestModel, Text
from .files import FilePath, Offset, XattrsText

ID = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$"
LONGEST_HOLD = 600.0
_REPEATABLE = "Choose one, and repeating the request is safe. Default: a random one"


def new_id() -> str:
    return secrets.token_hex(8)


class Terminal(RequestModel):
    rows: Count = Field(24, ge=1, le=65535)
    cols: Count = Field(80, ge=1, le=65535)


class ProcessSpec(RequestModel):
    """`env` adds to the sandbox's own. `cwd` and `user` replace them."""

    id: str = Field(default_factory=new_id, pattern=ID, description=_REPEATABLE)
    command: Command
    service: ServiceName | None = None
    env: Environment = Field({})
    cwd: GuestPath | None = None
    user: Short | None = None
    timeout: Annotated[Duration, Field(gt=0, le=30 * 86400)] | None = Field(
        None, description="Running time after which it is killed. Time spent frozen does not count"
    )
    stdin: Text | None = Field(None, description="Its input, or with `interactive` the start of it")
    interactive: bool = Field(False, description="Keep its input open for the `input` route")
    terminal: Terminal | None = Field(None, description="Run it on a terminal, which implies `interactive`")

    @property
    def argv(self) -> list[str]:
        return argv_of(self.command)


class OutputQuery(RequestModel):
    cursor: int = Field(0, ge=0, description="Go on after the event that carried this")
    follow: bool = Field(False, description="Wait for more, and hold the writer back rather than drop any")
    wait: float | None = Field(None, ge=0, le=86400, description="Follow for at most this many seconds")
    reader: str = Field("anonymous", pattern=ID, description="Tells apart those who read at the same time")
    hold: float | None = Field(
        None,
        ge=0,
        le=LONGEST_HOLD,
        description="Keep what follows `cursor` for this many seconds after the response. "
        "Default: 30 with `follow`, else 0",
    )

    @model_validator(mode="after")
    def _check_wait(self) -> Self:
        if self.wait is not None and not self.follow:
            raise ValueError("`wait` needs `follow`")
        return self


class InputQuery(RequestModel):
    offset: int = Field(ge=0, description="Of the body's first byte in all that this writer sends")
    writer: str = Field("anonymous", pattern=ID, description="Tells apart those who write to one process")
    close: bool = Field(False, description="The input ends with this body")
    wait: float = Field(10.0, ge=0, le=10, description="Seconds to wait while earlier input is unread")


class InputStatus(ResponseModel):
    offset: int = Field(description="The bytes taken from this writer. Send the rest again")
    open: bool


class Signal(RequestModel):
    number: Count = Field(ge=1, le=64)


class ProcessStatus(ResponseModel):
    id: str
    command: str = Field(description="At most its first 1000 characters")
    pid: int | None = Field(None, description="In the guest, for one that was started in the background")
    cwd: str | None = Field(None, description="As it was given")
    env: dict[str, str] | None = Field(None, description="As it was given, while it runs, up to about 4 KB")
    running: bool
    exit_code: int | None = Field(None, description="128 + N after signal N; 127 and 126 as in a shell")
    signal: int | None = Field(None, description="That ended it")
    timed_out: bool = False
    reason: str | None = Field(None, description="A limit that it ran into, or why it did not start")
    denied: list[str] = Field(
        [], description="If it failed: the last destinations that the sandbox was refused while it ran"
    )
    terminal: bool = False
    input_open: bool
    output_size: int = Field(description="Bytes so far, of both streams")
    dropped: int = Field(description="How many of the first of them are no longer kept")
    started_at: datetime
    finished_at: datetime | None = None


class ProcessList(ResponseModel):
    processes: list[ProcessStatus]


class ConnectionSpec(RequestModel):
    id: str = Field(default_factory=new_id, pattern=ID, description=_REPEATABLE)
    port: Count = Field(ge=1, le=65535, description="On the guest's loopback address")
    service: ServiceName | None = None


class PathQuery(RequestModel):
    path: FilePath = Field(description="A relative path starts at the sandbox's `cwd`")
    user: Short | None = Field(
        None, description="Who owns what is written. Default: a file's owner, or the sandbox's user"
    )
    service: ServiceName | None = None


class DownloadQuery(PathQuery):
    archive: bool = Field(False, description="`path` is a folder, and its content travels as a plain tar")


class ReadQuery(DownloadQuery):
    offset: Offset = Field(0, description="The first byte of the file to send")
    length: Offset | None = Field(None, description="The most bytes to send. Default: all")

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.archive and (self.offset or self.length is not None):
            raise ValueError("an `archive` takes neither `offset` nor `length`")
        return self


class UploadQuery(DownloadQuery):
    mode: str | None = Field(
        None, pattern=r"^[0-7]{1,4}$", description="Of a file, in octal. Default: the one that it has, or 644"
    )
    xattrs: XattrsText | None = Field(
        None, description='Extended attributes of a file, as a JSON object such as `{"user.origin": "ci"}`'
    )

    @model_validator(mode="after")
    def _check_xattrs(self) -> Self:
        if self.archive and self.xattrs:
            raise ValueError("an `archive` takes no `xattrs`")
        return self


class FileStatus(ResponseModel):
    kind: Literal["file", "folder", "other"]
    size: int
    mode: int


@dataclass(frozen=True)
class ExecResult:
    """How a command in a sandbox ended. With `truncated`, some of its output is missing."""

    exit_code: int
    stdout: bytes
    stderr: bytes
    timed_out: bool = False
    truncated: bool = False
    reason: str | None = None

    @property
    def undelivered(self) -> list[str]:
        """As for a job: a sentence for each thing that the result lacks."""
        cut = "some of its output is not in the result; read it as it comes, or write it to a file"
        return [cut] if self.truncated else []

"""A session as plain data, to be stored in the snapshot of its VM."""

from datetime import datetime
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from ..masking import MaskerState


class _SessionModel(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class Piece(NamedTuple):
    start: int  # in the output of both streams together
    stream: int
    data: bytes

    @property
    def end(self) -> int:
        return self.start + len(self.data)


class OutboxState(_SessionModel):
    pieces: list[Piece] = []
    end: int = 0
    over: bool = False
    holds: dict[str, tuple[int, float]] = {}  # each reader's cursor, and the seconds that it has to return


class InboxState(_SessionModel):
    offset: int = 0  # taken from all clients
    writers: dict[str, int] = {}  # taken from each, the latest last
    pending: bytes = b""  # the last of that, which the guest has not been sent
    closing: bool = False
    closed: bool = False  # the guest has been told


class CommandFacts(_SessionModel):
    id: str
    number: int  # of its call
    fingerprint: str  # of what was asked, to tell a repeat from a clash of ids
    command: str
    terminal: bool
    time_left: float | None
    started_at: datetime
    finished_at: datetime | None = None
    exit_code: int | None = None
    timed_out: bool = False
    reason: str | None = None
    delivered: bool = False  # a reader has been sent its end


class CommandState(_SessionModel):
    facts: CommandFacts
    inbox: InboxState
    outbox: OutboxState = OutboxState()
    maskers: dict[int, MaskerState] = {}


class SessionState(_SessionModel):
    version: Literal[1] = 1
    commands: list[CommandState] = []
    forgotten: list[str] = []

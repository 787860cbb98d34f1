"""A session as plain data, to be stored in the snapshot of its VM."""

from datetime import datetime
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from sandfleet.models.guest.code import CellError, CellSpec, ContextSpec

from ...masking import MaskerState
from ..code.framing import SplitterState


class _SessionModel(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class OutputPiece(NamedTuple):
    start: int  # in the output of both streams together
    stream: int
    data: bytes

    @property
    def end(self) -> int:
        return self.start + len(self.data)


class OutboxState(_SessionModel):
    pieces: list[OutputPiece] = []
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
    pid: int | None = None
    cwd: str | None = None
    env: dict[str, str] | None = None
    terminal: bool
    time_left: float | None
    started_at: datetime
    finished_at: datetime | None = None
    exit_code: int | None = None
    signal: int | None = None
    timed_out: bool = False
    reason: str | None = None
    denied: list[str] = []
    delivered: bool = False  # a reader has been sent its end


class CommandState(_SessionModel):
    facts: CommandFacts
    inbox: InboxState
    outbox: OutboxState = OutboxState()
    maskers: dict[int, MaskerState] = {}


class CellFacts(_SessionModel):
    id: str
    context: str
    fingerprint: str  # of what was asked, to tell a repeat from a clash of ids
    spec: CellSpec | None  # until its turn
    time_left: float | None
    execution_count: int | None = None
    stopping_for: float | None = None  # the seconds since it was to be interrupted
    interrupts: int = 0  # that were sent
    ended_streams: set[int] = set()
    overflow: int = 0  # kept since it was to be interrupted, without waiting for a reader
    error: CellError | None = None
    timed_out: bool = False
    truncated: bool = False
    state_lost: bool = False
    refused: bool = False
    reason: str | None = None
    denied: list[str] = []
    delivered: bool = False  # a reader has been sent its end


class CellState(_SessionModel):
    facts: CellFacts
    outbox: OutboxState = OutboxState()
    maskers: dict[int, MaskerState] = {}


class KernelState(_SessionModel):
    number: int  # of its call
    user: str
    mark: str
    ready: bool = False
    starting_for: float = 0.0
    execution_count: int = 0
    input_size: int = 0  # of all requests
    pending: bytes = b""  # the last of those, which the guest may not have been sent
    splitters: dict[int, SplitterState] = {}


class ContextState(_SessionModel):
    spec: ContextSpec
    created_at: datetime
    kernel: KernelState | None = None
    queue: list[str] = []  # of cells, the running one first
    loss: str | None = None  # how its last kernel ended, if no cell has reported that


class InterpreterState(_SessionModel):
    contexts: list[ContextState] = []
    cells: list[CellState] = []
    forgotten: list[str] = []
    spare_is_used: bool = False


class SessionState(_SessionModel):
    version: Literal[1] = 1
    commands: list[CommandState] = []
    forgotten: list[str] = []
    code: InterpreterState = InterpreterState()

"""The host's side of a VM, which is stored in its snapshot and read by every later release."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from ..masking import MaskerState


class _Stored(BaseModel):
    model_config = ConfigDict(hide_input_in_errors=True, ser_json_bytes="base64", val_json_bytes="base64")


class OutputState(_Stored):
    sizes: dict[int, int]
    tails: dict[int, bytes]
    truncated: bool
    maskers: dict[int, MaskerState] = {}


class CommandState(_Stored):
    """The command of a suspended job."""

    number: int
    input_offset: int
    seconds_left: float
    output: OutputState


class HostState(_Stored):
    format: Literal[1] = 1
    env: dict[str, str] = {}  # the user's own, without the image's
    cwd: str | None = None
    user: str | None = None
    session: bytes | None = None
    command: CommandState | None = None
    gateway: bytes | None = None
    masked: list[str] = Field([], repr=False)  # given to this VM or an ancestor, oldest first
    salt: str = ""  # a part is named by its hash, against which a weak secret could otherwise be guessed

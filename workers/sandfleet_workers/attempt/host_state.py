"""The host's side of a VM, which is stored in its snapshot and read by every later release."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class _Stored(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class OutputState(_Stored):
    sizes: dict[int, int]
    tails: dict[int, bytes]
    truncated: bool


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

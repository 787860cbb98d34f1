"""The host's side of a channel as plain data, to be stored beside a snapshot of the guest."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from sandfleet_templates.agent import messages


class _ChannelModel(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class CallState(_ChannelModel):
    credit: int = messages.WINDOW  # what the host may still send
    allowance: int = messages.WINDOW  # what the guest may still send
    consumed: int = 0  # taken from the inbox, and not yet credited to the guest
    input_offset: int = 0  # where a source of input has to go on
    input_ended: bool = False
    inbox: list[tuple[int, bytes]]  # kind and body
    pid: int | None = None
    exit: bytes | None = None
    done: bool = False
    refusal: str | None = None
    is_hold: bool = False  # the commands stand still while it is open


class ChannelState(_ChannelModel):
    version: Literal[1] = 1  # of the protocol that this guest speaks
    revision: int = 0  # of its agent
    received: int = 0
    acked: int = 0
    unacked: bytes = b""
    undecoded: bytes = b""
    last_call: int = 0
    calls: dict[int, CallState] = {}

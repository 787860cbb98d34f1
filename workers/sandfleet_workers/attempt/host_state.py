"""The host's side of a VM, which is stored in its snapshot and read by every later release."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, model_validator

from ..masking import MaskerState
from ..volumes.version import VolumeVersion
from .secrets import AttemptSecrets, StartRefused

_MOST_MASKED, _MOST_MASKED_SIZE = 4096, 2 * 1024 * 1024


class _HostStateModel(BaseModel):
    model_config = ConfigDict(hide_input_in_errors=True, ser_json_bytes="base64", val_json_bytes="base64")


class OutputState(_HostStateModel):
    sizes: dict[int, int]
    tails: dict[int, bytes]
    truncated: bool
    maskers: dict[int, MaskerState] = {}


class SuspendedCommand(_HostStateModel):
    """The command of a suspended job."""

    number: int
    input_offset: int
    seconds_left: float
    output: OutputState
    disturbed: bool = False  # a suspension that it had not agreed to may be why it fails


class MountedVolume(_HostStateModel):
    id: str  # by which the agent knows it
    version: VolumeVersion | None  # that it was mounted with


class HostState(_HostStateModel):
    format: Literal[1] = 1
    env: dict[str, str] = {}  # the user's own, without the image's
    cwd: str | None = None
    user: str | None = None
    session: bytes | None = None
    command: SuspendedCommand | None = None
    gateway: bytes | None = None
    masked: list[str] = Field([], repr=False)  # given to this VM or an ancestor, oldest first
    minted: list[str] = Field([], repr=False)  # those of them that were short-lived
    lists_checkouts: bool = True  # its disk has a list of all that checkouts ever brought to it
    volumes: dict[str, MountedVolume] = {}  # its own, by name, and not those of what it started from
    salt: str = ""  # a part is named by its hash, against which a weak secret could otherwise be guessed

    @model_validator(mode="after")
    def _note_what_was_not_stored(self, info: ValidationInfo) -> Self:
        if info.mode == "json" and "lists_checkouts" not in self.model_fields_set:
            self.lists_checkouts = False
        return self

    def remember(self, secrets: AttemptSecrets) -> None:
        """Add the values that the guest is given. Only a minted one, long replaced, is ever forgotten."""
        given = secrets.in_memory
        minted = [each.value for each in secrets.opened if each.secret.minter and each.value in given]
        masked = dict.fromkeys([*self.masked, *given])
        old = [value for value in self.minted if value not in given]
        size = sum(map(len, masked))
        while len(masked) > _MOST_MASKED or size > _MOST_MASKED_SIZE:
            if not old:
                raise StartRefused(
                    "its VM and that VM's ancestors were given more values of secrets than can be masked; "
                    "start from it without `secrets`, or from a template"
                )
            size -= len(forgotten := old.pop(0))
            masked.pop(forgotten, None)
        self.masked, self.minted = list(masked), old + minted

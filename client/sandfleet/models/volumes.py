"""Volumes: named folders that outlive a VM."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from ..errors import InvalidRequest
from .results import ResponseModel
from .spec.validation import CString, RequestModel, SchemaHints

VOLUME_NAME = r"^[A-Za-z0-9_][A-Za-z0-9._@+=-]{0,199}$"
MAX_VOLUMES = 16


def _volume_name(name: str) -> str:
    if not re.fullmatch(VOLUME_NAME, name):
        raise ValueError(
            f"{name!r:.70} is not a volume's name, which has 1 to 200 letters, digits and `._@+=-`, "
            "and starts with a letter, a digit or `_`"
        )
    return name


VolumeName = Annotated[str, AfterValidator(_volume_name), SchemaHints(pattern=VOLUME_NAME)]


class VolumeMount(RequestModel):
    name: VolumeName
    path: CString = Field(
        min_length=1,
        max_length=1024,
        description="Where it appears in the guest; a relative path starts at `cwd`, and `~` at the home",
    )
    mode: Literal["exclusive", "read_only", "cache"] = Field(
        "exclusive",
        description="`exclusive`: one holder at a time, whose changes are saved. "
        "`read_only`: the version at its start. `cache`: a copy of its own, saved if the job succeeds",
    )
    fallback: VolumeName | None = Field(
        None, description="For a cache that is new: start from the newest one whose name begins with this"
    )
    save: bool = Field(True, description="False for a cache that is only read")

    @model_validator(mode="after")
    def _check_mode(self) -> Self:
        if self.mode != "cache" and (self.fallback or not self.save):
            raise ValueError("`fallback` and `save` are for `mode: cache`")
        return self

    @property
    def is_saved(self) -> bool:
        return self.mode != "read_only" and self.save


def parse_mount(text: str, **fixed: str) -> dict[str, str]:
    """The fields in `NAME:PATH[:MODE][:fallback=PREFIX][:save=false]`. `VolumeMount` checks their values."""
    name, _, rest = text.partition(":")
    path, *options = rest.split(":")
    if not (name and path):
        raise InvalidRequest(f"the volume {text!r:.70} needs a name and a path, as in data:/data")
    fields = {"name": name, "path": path, **fixed}
    for option in options:
        field, value = option.split("=", 1) if "=" in option else ("mode", option)
        if field in fields:
            raise InvalidRequest(f"the volume {text!r:.70} has a `{field}` already, so remove {option!r:.70}")
        fields[field] = value
    return fields


def with_mounts(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A job's or a sandbox's fields, with its `volumes` as the list of mappings that the server takes."""
    given = fields.get("volumes")
    if isinstance(given, str | Mapping):
        given = [given]
    if not isinstance(given, list | tuple):
        return dict(fields)
    return {**fields, "volumes": [parse_mount(each) if isinstance(each, str) else each for each in given]}


class Volume(ResponseModel):
    name: str
    cache: bool = Field(description="It was made with `mode: cache`, and may be evicted")
    version: int = Field(description="How often it has been saved")
    size: int = Field(description="The bytes of its files")
    files: int = Field(description="Its files, folders and links")
    stored_bytes: int = Field(description="In the object store, some perhaps shared with other volumes")
    holder: str | None = Field(None, description="The job or sandbox that has it exclusively")
    waiting: int = Field(0, description="How many others wait for that one")
    saved_by: str | None = Field(None, description="The job or sandbox that saved this version")
    created_at: datetime
    saved_at: datetime | None = None
    used_at: datetime
    expires_at: datetime | None = Field(None, description="When a cache is evicted, unless it is used again")


class VolumePage(ResponseModel):
    volumes: list[Volume]
    next: str | None = Field(None, description="Pass as `cursor` for older ones; null on the last page")

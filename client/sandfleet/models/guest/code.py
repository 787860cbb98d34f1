"""Cells of code and the contexts that keep their state, as the server accepts and reports them."""

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from ..results import ResponseModel
from ..spec.fields import Environment, GuestPath, Short
from ..spec.validation import Duration, RequestModel, Text
from .processes import ID, new_id

Language = Literal["python", "javascript", "typescript", "bash", "r", "java"]

PROGRAMS: Mapping[Language, str] = {
    "python": "python3",
    "javascript": "node",
    "typescript": "node",
    "bash": "bash",
    "r": "Rscript",
    "java": "java",
}
"""What runs each language, as a policy's `programs` and the audit trail name it."""

_REPEATABLE = "Choose one, and repeating the request is safe. Default: a random one"


def is_binary(media_type: str) -> bool:
    """Whether a result of this type travels as base64."""
    is_media = media_type.startswith(("image/", "audio/", "video/")) and not media_type.endswith("+xml")
    return is_media or media_type in ("application/pdf", "application/octet-stream")


class CellSpec(RequestModel):
    id: str = Field(default_factory=new_id, pattern=ID, description=_REPEATABLE)
    code: Text
    language: Language = "python"
    context: str | None = Field(
        None, pattern=ID, description="It is made on first use. Default: the one named after the language"
    )
    env: Environment = Field({}, description="Variables for this cell only")
    timeout: Annotated[Duration, Field(gt=0, le=30 * 86400)] | None = Field(
        None, description="Running time after which it is interrupted. Its wait for a kernel does not count"
    )


class CellError(ResponseModel):
    """What a cell raised, or `KernelDied`."""

    name: str
    value: str
    traceback: str


class CellStatus(ResponseModel):
    id: str
    context: str
    running: bool = Field(description="Also while it waits for its turn")
    execution_count: int | None = Field(None, description="From 1 in each kernel. Null until its turn")
    error: CellError | None = None
    timed_out: bool = False
    truncated: bool = Field(False, description="Some of its output or results could not be kept")
    state_lost: bool = Field(False, description="The context's kernel ended, during the cell or before it")
    refused: bool = Field(False, description="No kernel could start, so it did not run")
    reason: str | None = Field(None, description="Why it was refused, or the state was lost")
    denied: list[str] = Field(
        [], description="If it failed: the last destinations that the sandbox was refused while it ran"
    )


class ContextSpec(RequestModel):
    id: str = Field(default_factory=new_id, pattern=ID, description=_REPEATABLE)
    language: Language = "python"
    cwd: GuestPath | None = Field(None, description="A relative path starts at the sandbox's `cwd`")
    env: Environment = Field({}, description="It adds to the sandbox's own")
    user: Short | None = Field(None, description="As whom its cells run. Default: the sandbox's user")


class CodeContext(ResponseModel):
    """A set of variables and imports that cells share."""

    id: str
    language: Language
    cwd: str = Field(description="The folder in which its kernel starts")
    state: Literal["stopped", "idle", "busy"] = Field(
        description="`stopped` has no kernel until a cell comes"
    )
    execution_count: int = Field(description="The cells that its present kernel has been given")
    created_at: datetime


class ContextList(ResponseModel):
    contexts: list[CodeContext]

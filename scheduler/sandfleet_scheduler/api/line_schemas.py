"""What one line of each JSON Lines stream holds, for the OpenAPI description."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from sandfleet.models.processes import ProcessStatus


class LogLine(BaseModel):
    stream: Literal["stdout", "stderr", "notice", "alive", "end"]
    attempt: int
    cursor: str = Field(description="Pass it as `cursor` to go on after this line")
    data: str = Field(description="In base64")


class OutputLine(BaseModel):
    stream: Literal["stdout", "stderr", "dropped", "alive", "pause", "end"]
    cursor: int = Field(description="Pass it as `cursor` to go on after this line")
    data: str = Field("", description="With `stdout` and `stderr`, in base64")
    size: int = Field(0, description="With `dropped`: the bytes that are no longer kept")
    id: str | None = Field(None, description="With `alive`: that of the process or the connection")
    process: ProcessStatus | None = Field(None, description="With the `end` of a process")
    error: str | None = Field(None, description="With the `end` of a connection that was reset")


class AuditLine(BaseModel):
    """Each kind of `event` adds fields of its own."""

    model_config = ConfigDict(extra="allow")

    format: int
    tenant: str
    seq: int
    time: datetime
    event: str
    subject: str
    actor: str | None = None
    prev: str = Field(description="The `hash` of the line before")
    hash: str = Field(description="SHA-256 of the line without it, as JSON with sorted keys and no spaces")


LINES: dict[str, type[BaseModel]] = {
    "get_logs": LogLine,
    "exec_command": OutputLine,
    "get_output": OutputLine,
    "read_connection": OutputLine,
    "export_audit": AuditLine,
}

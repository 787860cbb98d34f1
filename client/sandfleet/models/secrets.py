"""Secrets, as the server accepts and reports them. No report holds a value."""

import re
from datetime import datetime
from typing import Annotated, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from ..errors import InvalidRequest
from .fleet import NAME
from .http.request_paths import normal_path
from .results import ResponseModel
from .spec.fields import SECRET_NAME, Short
from .spec.network import DestinationText
from .spec.validation import CString, Duration, RequestModel, SchemaHints

SHORTEST, LONGEST = 6, 16 * 1024
_REQUEST = r"^(\*|[A-Za-z]+) (/[!-~]*)$"


def value_problem(value: str, *, brokered: bool) -> str | None:
    """Why this cannot be a secret's value."""
    if "\0" in value:
        return "contains a NUL character"
    if len(value.strip()) < SHORTEST:
        return f"has fewer than {SHORTEST} characters, so masking it would spoil other output"
    if len(value.encode()) > LONGEST:
        return f"is longer than {LONGEST // 1024} KiB"
    if brokered and not (value.isascii() and value.isprintable()):
        return "cannot stand in a header, so it cannot have `hosts`: it must be one line of ASCII"
    return None


def _request(text: str) -> str:
    if not (match := re.fullmatch(_REQUEST, text)):
        raise ValueError(f"{text!r:.70} is not a method and a path, such as 'POST /v1/messages'")
    if "?" in text:
        raise ValueError(f"{text!r:.70} has a query, but only paths are compared")
    try:
        return f"{match[1].upper()} {normal_path(match[2])}"
    except ValueError as error:
        raise ValueError(f"the path of {text!r:.70} {error}, so no request could match it") from None


RequestPattern = Annotated[
    str,
    Field(max_length=512),
    AfterValidator(_request),
    SchemaHints(pattern=_REQUEST, examples=["POST /v1/messages"]),
]


class SecretSpec(RequestModel):
    """It has either a `value` or a `minter`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"value": "a-key-of-some-service"}]})

    value: Annotated[CString, SchemaHints(minLength=SHORTEST, maxLength=LONGEST)] | None = Field(
        None, repr=False
    )
    minter: Annotated[str, Field(pattern=NAME)] | None = Field(
        None, description="In place of a value: one of the workers' `minters`, run for each attempt"
    )
    hosts: list[DestinationText] = Field(
        [], max_length=32, description="Broker it: guests get a placeholder, and only these hosts the value"
    )
    requests: Annotated[list[RequestPattern], Field(min_length=1, max_length=64)] | None = Field(
        None,
        description="With `hosts`: only these may carry it, each `METHOD /PATH`; `*` stands for any text",
    )
    templates: Annotated[list[Short], Field(max_length=100)] | None = Field(
        None, description="Only work on these may use it; `*` stands for any text"
    )
    expires: Annotated[Duration, Field(gt=0, le=3650 * 86400)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.value is None) == (self.minter is None):
            raise ValueError("give either a `value` or a `minter`")
        if self.value is not None and (cause := value_problem(self.value, brokered=bool(self.hosts))):
            raise ValueError(f"the value {cause}")
        if self.requests and not self.hosts:
            raise ValueError("`requests` needs `hosts`: a guest that has the value can send it anywhere")
        if any(host.partition(":")[0] == "*" for host in self.hosts):
            raise ValueError("`hosts` cannot be `*`: a guest could send the value to a host of its own")
        return self


class Closed(ResponseModel):
    """Memory that holds a value which may no longer be used. `disk_only` still opens the files."""

    source: str = Field(description="The job or sandbox whose memory it is")
    snapshot: str | None = Field(None, description="Null for a running sandbox, until its next freeze")


class Secret(ResponseModel):
    name: str
    tenant: str
    minter: str | None = None
    hosts: list[str] = Field([])
    requests: list[str] | None = None
    templates: list[str] | None = None
    created_at: datetime
    expires_at: datetime | None = None
    closed: list[Closed] | None = Field(
        None, description="In the answer to a set or a remove: what can no longer be resumed or started from"
    )


class SecretList(ResponseModel):
    secrets: list[Secret]
    next: str | None = Field(None, description="Pass as `cursor` for more; null on the last page")


def check_secret_name(name: str) -> None:
    if not re.fullmatch(SECRET_NAME, name):
        raise InvalidRequest("a secret's name is that of a variable: letters, digits and _, as in API_KEY")

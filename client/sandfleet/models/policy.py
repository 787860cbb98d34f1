"""A tenant's policy: what its work may ask for, and what waits for an approval."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from .spec.network import MOST_REGISTRIES, DestinationText, PackageRules, Registry
from .spec.validation import Count, CString, Duration, RequestModel, Size

_Patterns = Annotated[
    list[Annotated[CString, Field(min_length=1, max_length=256)]],
    Field(max_length=1000, description="Names, in which `*` stands for any text"),
]


class Hold(RequestModel):
    """Work that meets every given condition waits for an approval."""

    what: Annotated[
        list[Literal["job", "sandbox", "artifacts"]],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
        Field(min_length=1, max_length=3),
    ]
    templates: _Patterns | None = None
    programs: _Patterns | None = None
    secrets: _Patterns | None = None
    network: bool | None = None
    labels: dict[CString, CString] = Field({}, max_length=64)
    reason: CString = Field("a rule of its tenant holds it", min_length=1, max_length=256)


class Policy(RequestModel):
    """Null means no limit. The sizes are those of one VM."""

    templates: _Patterns | None = None
    programs: _Patterns | None = None
    secrets: _Patterns | None = None
    destinations: Annotated[list[DestinationText], Field(max_length=1000)] | None = None
    registries: Annotated[list[Registry], Field(max_length=MOST_REGISTRIES)] | None = None
    packages: PackageRules = PackageRules()
    cpus: Annotated[Count, Field(ge=1, le=255)] | None = None
    memory: Size | None = None
    disk: Size | None = None
    timeout: Duration | None = None
    lifetime: Duration | None = None
    hold: list[Hold] = Field([], max_length=100)


class Decision(RequestModel):
    what: Literal["run", "artifacts"] | None = Field(
        None, description="Default: its run, unless rules hold only its artifacts"
    )
    change: Annotated[Count, Field(ge=1, le=2**31)] | None = Field(
        None, description="Decide on a sandbox's `held_change` of this number"
    )
    note: CString = Field("", max_length=1000, description="For the audit trail, and a rejection's reason")

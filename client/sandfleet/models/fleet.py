"""Workers, tenants, tokens and pruning, as the server accepts and reports them."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from .policy import Policy
from .results import ResponseModel
from .spec.network import MOST_REGISTRIES, Registry
from .spec.validation import Count, CString, Duration, Priority, RequestModel, SchemaHints, Size

NAME = r"^[a-zA-Z0-9][a-zA-Z0-9._-]{0,62}$"
Role = Literal["read", "submit", "templates", "approve", "admin"]


class Resources(ResponseModel):
    slots: int = 0
    cpus: int = 0
    memory: int = Field(0, description="MiB")
    disk: int = Field(0, description="MiB")


class WorkerStatus(ResponseModel):
    name: str
    state: Literal["ready", "draining", "quarantined", "stalled", "offline"] = Field(
        description="Only a `ready` worker gets jobs; a `stalled` one is not consuming its queue"
    )
    stopping: bool = Field(False, description="It drains in order to exit, so it cannot be resumed")
    vmm: str
    vmm_version: str
    accel: str
    jail: list[str] = Field([], description="The layers that confine each of its VMMs")
    network: bool = Field(False, description="Whether it can give guests a network")
    capacity: Resources
    used: Resources
    warm: dict[str, int] = Field(description="Pooled VMs by `TEMPLATE/CPUS/MEMORY/DISK`")
    last_fault: str | None = None
    seen_at: datetime


class FleetStatus(ResponseModel):
    version: str
    tenant: str = Field(description="The caller's tenant, whose jobs are counted here")
    queued: int
    running: int
    workers: int = Field(description="Workers that are ready for jobs")
    accel: list[str] = Field(description="The accelerators of the workers that are online")


def _folder(prefix: str) -> str:
    """End a grant at a slash, so that one for `team` does not cover `team2`."""
    if not prefix.startswith("s3://") or not prefix.removeprefix("s3://").partition("/")[0]:
        raise ValueError(f"{prefix!r} is not like s3://bucket/prefix/")
    return prefix.removesuffix("/") + "/"


_Folder = Annotated[CString, AfterValidator(_folder), SchemaHints(pattern=r"^s3://[^/\x00][^\x00]*$")]


class TenantRules(RequestModel):
    """A tenant's share and quotas. Null means no limit."""

    weight: Count = Field(1, ge=1, le=10_000)
    max_cpus: Annotated[Count, Field(ge=0, le=10**9)] | None = None
    max_memory: Annotated[Size, Field(le=2**40)] | None = None
    max_queued: Count = Field(1_000_000, ge=0, le=10**9)
    max_priority: Priority = 100
    max_snapshots: Count = Field(10_000, ge=0, le=10**9)
    max_snapshot_size: Annotated[Size, Field(le=2**40)] | None = None
    max_stored: Annotated[Size, Field(le=2**40)] | None = Field(2**20, description="MiB in the object store")
    max_ledger: Annotated[Size, Field(le=2**40)] | None = Field(2048, description="MiB in Redis")
    max_requests: Annotated[Count, Field(ge=1, le=10**9)] | None = Field(
        1000, description="Requests a second, on each server"
    )
    max_waiting: Annotated[Count, Field(ge=1, le=10**9)] | None = Field(
        1000, description="Calls held open, on each server"
    )
    max_warm_shapes: Annotated[Count, Field(ge=0, le=10**9)] | None = Field(
        16, description="Combinations of template and size that each worker keeps warm for it"
    )
    private_packages: list[Registry] = Field(
        [],
        max_length=MOST_REGISTRIES,
        description="The registries that it may read with the login of a worker's host",
    )
    s3_prefixes: list[_Folder] = Field([], max_length=100)
    policy: Policy = Field(Policy(), description="Replaced as a whole")


class TenantStatus(ResponseModel):
    name: str
    weight: int
    max_cpus: int | None
    max_memory: int | None
    max_queued: int
    max_priority: int
    max_snapshots: int
    max_snapshot_size: int | None
    max_stored: int | None = None
    max_ledger: int | None = None
    max_requests: int | None = None
    max_waiting: int | None = None
    max_warm_shapes: int | None = None
    private_packages: list[str] = Field([])
    s3_prefixes: list[str]
    policy: dict[str, Any] = Field({}, description="Its limits and holds, without those that are unset")
    snapshot_bytes: int = Field(description="Stored for its snapshots, each shared part counted once")
    stored_bytes: int = Field(0, description="All that it has in the object store, against `max_stored`")
    ledger_bytes: int = Field(0, description="All that it has in Redis, against `max_ledger`")
    queued: int
    used: Resources


class TokenRequest(RequestModel):
    tenant: Annotated[str, Field(pattern=NAME)] | None = Field(None, description="Default: the caller's own")
    roles: list[Role] = Field(["submit"], min_length=1, max_length=5)
    expires: Annotated[Duration, Field(gt=0, le=3650 * 86400)] = 90 * 86400.0
    note: CString = Field("", max_length=256)
    sandbox: Annotated[str, Field(pattern=r"^sbx_[0-9a-f]{25}$")] | None = Field(
        None, description="The one sandbox that it reaches. Its role is then `read` or `submit`"
    )

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        if self.sandbox and not {"read", "submit"}.issuperset(self.roles):
            raise ValueError("a token for one sandbox has the role `read` or `submit`")
        return self


class TokenStatus(ResponseModel):
    id: str
    tenant: str
    roles: list[Role]
    note: str
    sandbox: str | None = Field(None, description="The one sandbox that it reaches")
    parent: str | None = Field(None, description="The id of the token that made it, and with which it ends")
    created_at: datetime
    expires_at: datetime


class NewToken(TokenStatus):
    token: str = Field(description="Shown once; the fleet keeps only its hash")


class Prune(RequestModel):
    older_than: Annotated[Duration, Field(le=36500 * 86400)] = Field(
        description="Remove what ended, or was last used, at least this long ago"
    )


class Pruned(ResponseModel):
    """How many of each were removed."""

    jobs: int = Field(0, description="Ended jobs with their logs and artifacts, and destroyed sandboxes")
    uploads: int = 0
    batches: int = 0
    steps: int = Field(0, description="Cached steps of builds")
    more: bool = Field(False, description="The request ran out of time; repeat it for the rest")

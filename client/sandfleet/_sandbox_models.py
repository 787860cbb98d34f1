"""Sandboxes and snapshots, as the server accepts and reports them."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from ._results import Reported
from ._spec import MachineSpec
from ._validation import Count, Duration, Written

SandboxState = Literal["held", "queued", "running", "frozen", "destroyed", "lost"]
Lifetime = Annotated[Duration, Field(gt=0, le=30 * 86400)]


class SandboxSpec(MachineSpec):
    """`env`, `cwd`, `user` and `pids` are the defaults of its commands."""

    lifetime: Lifetime = Field(86400.0, description="It is destroyed this long after it was made")
    idle_timeout: Annotated[Duration, Field(le=30 * 86400)] = Field(
        60.0, description="It freezes after this long with no command, connection or call; 0 means never"
    )


class Extend(Written):
    lifetime: Lifetime = Field(description="Counted from now")


class Resume(Written):
    disk_only: bool = Field(False, description="Boot its files afresh, on any worker; its processes are gone")


class TakeSnapshot(Written):
    expires: Annotated[Duration, Field(gt=0, le=3650 * 86400)] | None = Field(
        None, description="Default: the server's `keep_snapshots`"
    )


class Fork(Written):
    count: Count = Field(1, ge=1, le=100)


class SandboxStatus(Reported):
    id: str
    state: SandboxState
    tenant: str
    template: str = Field(description="`NAME@VERSION`")
    priority: int
    cpus: int
    memory: int = Field(description="MiB")
    disk: int = Field(description="MiB")
    labels: dict[str, str] = Field({})
    idle_timeout: float
    waiting: str | None = Field(None, description="Why a queued sandbox has not started")
    reason: str | None = Field(None, description="Why it ended, was lost, or did not resume")
    snapshot: str | None = Field(None, description="Its last snapshot, from which it would resume")
    worker: str | None = Field(None, description="Where it runs, or last ran")
    vmm: str | None = None
    accel: str | None = None
    start: Literal["pool", "restore", "boot"] | None = None
    created_at: datetime
    expires_at: datetime
    finished_at: datetime | None = None


class SandboxPage(Reported):
    sandboxes: list[SandboxStatus]
    next: str | None = Field(None, description="Pass as `cursor` for older ones; null on the last page")


class Snapshot(Reported):
    """The memory, devices and disk of a VM at one moment."""

    id: str
    tenant: str
    source: str = Field(description="The job or sandbox that it was taken of")
    template: str
    cpus: int
    memory: int = Field(description="MiB")
    disk: int = Field(description="MiB")
    size: int = Field(
        description="Stored bytes beyond its template's, some perhaps shared with other snapshots"
    )
    platform: str = Field(description="What a worker must run to resume its memory")
    in_use: bool = Field(description="A job or sandbox needs it, and it stays until none does")
    created_at: datetime
    expires_at: datetime | None = Field(description="Null where it lives only while it is in use")


class SnapshotPage(Reported):
    snapshots: list[Snapshot]
    next: str | None = None

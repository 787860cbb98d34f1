"""Sandboxes and snapshots, as the server accepts and reports them."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from .results import PendingApproval, ResponseModel
from .spec.fields import Labels
from .spec.machine import MachineSpec
from .spec.network import Network
from .spec.validation import Count, Duration, RequestModel

SandboxState = Literal["held", "queued", "running", "frozen", "destroyed", "lost"]
Lifetime = Annotated[Duration, Field(gt=0, le=30 * 86400)]
OnExpiry = Literal["destroy", "pause", "pause-disk-only"]


class SandboxSpec(MachineSpec):
    """`env`, `cwd`, `user` and `pids` are the defaults of its commands."""

    lifetime: Lifetime | None = Field(
        None,
        description="It is destroyed this long after it was made, even if in use. "
        "Without one it is kept until 30 days after its last use",
    )
    idle_timeout: Annotated[Duration, Field(le=30 * 86400)] = Field(
        60.0, description="It freezes after this long with no command, connection or call; 0 means never"
    )
    on_expiry: OnExpiry = Field("destroy", description="What happens when its lifetime ends")


class Extend(RequestModel):
    lifetime: Lifetime | None = Field(
        description="Counted from now. With null it is kept until 30 days after its last use"
    )


class Resume(RequestModel):
    disk_only: bool = Field(False, description="Boot its files afresh, on any worker; its processes are gone")
    lifetime: Lifetime | None = Field(
        None, description="For one that is paused, counted from now. Default: the one that it was made with"
    )


class Pause(RequestModel):
    disk_only: bool = Field(False, description="Its next `resume` boots its files afresh")


class Reset(RequestModel):
    snapshot: Annotated[str, Field(pattern=r"^(snap|job)_[0-9a-f]{25}$")] | None = Field(
        None, description="A snapshot, or a job that has ended frozen. Default: how the sandbox started"
    )
    disk_only: bool = Field(False, description="Boot the snapshot's files afresh, without its processes")


class TakeSnapshot(RequestModel):
    expires: Annotated[Duration, Field(gt=0, le=3650 * 86400)] | None = Field(
        None, description="Default: the server's `keep_snapshots`"
    )
    labels: Labels = Field({})


class Fork(RequestModel):
    count: Count = Field(1, ge=1, le=100)


class HeldChange(ResponseModel):
    """A `set_network` or a `reset` that was refused until someone approves it."""

    number: int = Field(description="By which an approver names it")
    what: Literal["network", "reset"]
    network: Network = Field(description="That the sandbox would have")
    snapshot: str | None = Field(None, description="That a reset would start from")
    reason: str = Field(description="That of the rule which holds it")
    actor: str = Field(description="Who asked for it")
    verdict: Literal["approved", "rejected"] | None = None


class SandboxRollback(ResponseModel):
    """A sandbox went on without the files that it had when it was lost."""

    at: datetime
    cause: str = Field(description="Why it was lost")
    snapshot: str | None = Field(None, description="The older snapshot that it went back to")
    snapshot_at: datetime | None = Field(None, description="When that was taken")
    rescued: str | None = Field(
        None, description="A snapshot with the files that it lacks, if their worker stored them later"
    )

    def __str__(self) -> str:
        taken = f" of {self.snapshot_at:%Y-%m-%d %H:%M:%S} UTC" if self.snapshot_at else ""
        to = f"snapshot {self.snapshot}{taken}" if self.snapshot else "an older state"
        rest = f"is in snapshot {self.rescued}" if self.rescued else "is missing"
        return f"went back to {to}, as {self.cause}; what it had written since {rest}"


class SandboxStatus(ResponseModel):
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
    on_expiry: OnExpiry = "destroy"
    paused: Literal["memory", "disk"] | None = Field(
        None, description="Set while only `resume` wakes it, to what that goes on from"
    )
    network: Network = Field(Network(), description="What it may reach now")
    hold: PendingApproval | None = Field(None, description="Set while its start waits for a verdict")
    held_change: HeldChange | None = Field(None, description="The last change that needed an approval")
    waiting: str | None = Field(None, description="Why a queued sandbox has not started, or a lost one waits")
    reason: str | None = Field(None, description="Why it ended, was lost, did not resume, or was rolled back")
    snapshot: str | None = Field(None, description="Its last snapshot, from which it would resume")
    rescued_at: datetime | None = Field(
        None, description="When its disk was last saved after its VM was lost"
    )
    rollback: SandboxRollback | None = Field(
        None, description="The last time that it went back to an older snapshot"
    )
    worker: str | None = Field(None, description="Where it runs, or last ran")
    vmm: str | None = None
    accel: str | None = None
    start: Literal["pool", "restore", "boot"] | None = None
    usage: dict[str, int | float] = Field({}, description="Of all its runs so far")
    created_at: datetime
    expires_at: datetime
    keep_unused: float | None = Field(
        None, description="With no `lifetime`: each use moves `expires_at` to this many seconds later"
    )
    finished_at: datetime | None = None
    webhook: str | None = Field(None, description="How the delivery of its latest change of state stands")


class MetricsSample(ResponseModel):
    """What a sandbox used at one moment, as its own kernel tells it. Sizes are in bytes."""

    at: datetime
    cpu_percent: float = Field(description="Since the sample before. 100 is all of its CPUs")
    memory_total: int
    memory_used: int = Field(description="Without what the kernel can free")
    memory_cached: int
    disk_total: int
    disk_used: int = Field(description="Without the template's own files")


class SandboxMetrics(ResponseModel):
    samples: list[MetricsSample] = Field(description="Oldest first")


class SandboxPage(ResponseModel):
    sandboxes: list[SandboxStatus]
    next: str | None = Field(None, description="Pass as `cursor` for older ones; null on the last page")


class Snapshot(ResponseModel):
    """The memory, devices and disk of a VM at one moment."""

    id: str
    tenant: str
    source: str = Field(description="The job or sandbox that it was taken of")
    template: str
    labels: dict[str, str] = Field({})
    network: Network = Field(Network(), description="The most that what starts from it may reach")
    cpus: int
    memory: int = Field(description="MiB")
    disk: int = Field(description="MiB")
    size: int = Field(
        description="Stored bytes beyond its template's, some perhaps shared with other snapshots"
    )
    exclusive_bytes: int | None = Field(None, description="Stored bytes that removing it alone would free")
    shared_bytes: int | None = Field(
        None, description="Stored bytes that it shares with stock, or with other things of its tenant's"
    )
    platform: str = Field(description="What a worker must run to resume its memory")
    disk_only: bool = Field(False, description="It is a rescued disk with no memory, so `from` boots it")
    in_use: bool = Field(description="A job or sandbox needs it, and it stays until none does")
    created_at: datetime
    expires_at: datetime | None = Field(description="Null where it lives only while it is in use")


class SnapshotPage(ResponseModel):
    snapshots: list[Snapshot]
    next: str | None = None

"""The keywords of the SDK's calls, for editors and type checkers. The models check their values."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, Literal, Required, TypedDict

from .models.spec.network import Network

Pathlike = str | os.PathLike[str]
# MiB, MiB a second or seconds as a number; or text with a unit, such as "1.5G", "10M/s" or "1h30m".
Amount = float | str
# Text, where a number stands for its digits.
_Texts = Mapping[str, str | float]
_Command = str | Sequence[str]
_Input = Pathlike | Mapping[str, Any]
_Volume = str | Mapping[str, Any]
NetworkOption = Mapping[str, str | Sequence[str] | None] | Network | Literal["none"]


class MachineOptions(TypedDict, total=False):
    """What jobs and sandboxes have in common. None asks for the default."""

    template: str | None
    env: _Texts | None
    cwd: str | None
    user: str | int | None
    from_: str | None
    disk_only: bool | None
    cpus: int | None
    memory: Amount | None
    disk: Amount | None
    pids: int | None
    disk_rate: Amount | None
    network: NetworkOption | None
    network_rate: Amount | None
    secrets: str | Sequence[str] | None
    priority: int | str | None
    labels: _Texts | None
    volumes: _Volume | Sequence[_Volume] | None
    files: Mapping[str, str | bytes] | None
    inputs: _Input | Sequence[_Input] | None
    idempotency_key: str | None
    webhook: str | None


class GradeOptions(TypedDict, total=False):
    """A job's `grade`."""

    command: Required[str | Sequence[Pathlike]]
    sees: Literal["artifacts", "files", "machine"] | None
    template: str | None
    user: str | int | None
    env: _Texts | None
    files: Mapping[str, str | bytes] | None
    inputs: _Input | Sequence[_Input] | None
    secrets: str | Sequence[str] | None
    network: NetworkOption | None
    timeout: Amount | None


class JobOptions(MachineOptions, total=False):
    """The keywords of `submit` and `run`."""

    service: str | None
    stdin: str | bytes | IO[bytes] | None
    artifacts: str | Sequence[str] | None
    grade: _Command | GradeOptions | None
    timeout: Amount | None
    retries: int | None
    max_faults: int | None
    preemptible: bool | None
    after: Literal["destroy", "freeze", "freeze-on-failure"] | None
    name: str | None
    needs: str | Sequence[str] | None
    when: Literal["success", "failure", "always"] | None
    group: str | None
    supersede: bool | None
    delay: Amount | None
    queue_timeout: Amount | None


class JobFields(JobOptions):
    """A whole job. Annotate the jobs that you give to `map` with it, to have them checked."""

    command: str | Sequence[Pathlike]


class SandboxOptions(MachineOptions, total=False):
    """The keywords of `sandbox`."""

    lifetime: Amount | None
    idle_timeout: Amount | None
    on_expiry: Literal["destroy", "pause", "pause-disk-only"] | None


class ImportOptions(TypedDict, total=False):
    """The keywords of `import_template`: how the template starts, and the size of the VMs that build it."""

    start: _Command | None
    ready: _Command | None
    ready_timeout: Amount | None
    on_restore: _Command | None
    prime: _Command | None
    systemd: bool | None
    cpus: int | None
    memory: Amount | None
    disk: Amount | None
    priority: int | str | None
    labels: _Texts | None
    idempotency_key: str | None
    tags: Sequence[str] | None
    current: bool | None
    on_progress: Callable[[str], object] | None
    on_uploaded: Callable[[], object] | None


class BuildOptions(ImportOptions, total=False):
    """The keywords of `build_template`."""

    dockerfile: Pathlike | None
    context: Pathlike | None
    compose: Pathlike | Mapping[str, Any] | None
    env: _Texts | None
    base: str | None
    run: _Command | None
    args: _Texts | None
    target: str | None
    cache: bool | None
    secrets: str | Sequence[str] | Mapping[str, str] | None
    network: NetworkOption | None
    timeout: Amount | None


class TenantOptions(TypedDict, total=False):
    """The keywords of `set_tenant`. None lifts a limit."""

    weight: int
    max_cpus: int | None
    max_memory: Amount | None
    max_queued: int
    max_priority: int | str
    max_snapshots: int
    max_snapshot_size: Amount | None
    max_stored: Amount | None
    max_ledger: Amount | None
    max_requests: int | None
    max_waiting: int | None
    max_warm_shapes: int | None
    private_packages: Sequence[str]
    s3_prefixes: Sequence[str]
    policy: Mapping[str, Any]

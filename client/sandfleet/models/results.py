"""What the fleet reports about a job. Fields that a newer server adds are ignored."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, computed_field, model_validator

State = Literal[
    "held", "queued", "running", "suspended", "succeeded", "failed", "timed_out", "cancelled", "errored"
]
Export = Literal["held", "approved", "rejected"]
FINAL_STATES: frozenset[str] = frozenset({"succeeded", "failed", "timed_out", "cancelled", "errored"})

# Workers write these into a result's `reason` and into its log. Stored jobs have them, so they cannot change.
VM_NOT_KEPT = "its VM was not kept"
NOT_ALL_COLLECTED = "its artifacts were not all collected"
PAST_THE_LOG_LIMIT = "output is past the log limit"
NOT_SAVED = "was not saved"  # of a volume; the ledger writes it too

DROPPED_UNREAD = "bytes of output were dropped unread"  # in a notice, after their number

OUTPUT_CUT = (
    "its output was cut off at the log limit; write large output to a file and keep that as an artifact, "
    "or raise the workers' max_log"
)
_NO_CONTENT = ("it is a FIFO", "it is a socket", "it is a device")


class ResponseModel(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Artifact(ResponseModel):
    path: str = Field(description="Relative to the job's `cwd`, or to `/` for a match outside it")
    kind: Literal["file", "link", "folder"] = "file"
    mode: int = 0o644
    size: int = 0
    sha256: str | None = None
    uri: str | None = Field(None, description="Where the object store holds a file")
    target: str | None = Field(None, description="What a link points to")
    outside: bool | None = Field(None, description="True if it is known to lie outside the job's `cwd`")


class SkippedArtifact(ResponseModel):
    path: str
    reason: str
    missing: bool = Field(
        False, description="The job asked for it, unlike a glob without a match or a FIFO inside a folder"
    )

    @model_validator(mode="before")
    @classmethod
    def _missing_by_reason(cls, fields: Any) -> Any:
        """Release 0.1.0 stored only the reason."""
        if not isinstance(fields, dict) or "missing" in fields:
            return fields
        path, reason = str(fields.get("path")), fields.get("reason")
        empty_glob = reason == "nothing matches this pattern" and any(magic in path for magic in "*?[")
        return {**fields, "missing": not (empty_glob or reason in _NO_CONTENT)}


class EndedAttempt(ResponseModel):
    attempt: int
    worker: str
    outcome: str = Field(description="A final state, or `fault` where the fleet failed")
    exit_code: int | None = None
    reason: str | None = None


class NetworkDecision(ResponseModel):
    """Equal ones are counted together."""

    host: str = Field(description="A name, or an address that the guest used without asking for a name")
    port: int | None = Field(None, description="Null for a lookup of the name")
    allowed: bool
    reason: str | None = Field(None, description="Why it was denied, or why an allowed connection failed")
    count: int = 1


class Package(ResponseModel):
    registry: str
    name: str
    version: str | None = None
    sha256: str | None = None
    size: int | None = None
    denied: str | None = Field(None, description="Why it was refused")


class NetworkReport(ResponseModel):
    decisions: list[NetworkDecision] = []
    packages: list[Package] = []
    sent: int = Field(0, description="Bytes from the guest")
    received: int = 0
    truncated: bool = Field(False, description="There were more decisions or packages than a result holds")

    @property
    def denied(self) -> list[NetworkDecision]:
        return [decision for decision in self.decisions if not decision.allowed]


class PendingApproval(ResponseModel):
    """What waits for an approver's verdict."""

    what: Literal["run", "artifacts"]
    reason: str = Field(description="That of the rule which holds it")
    actor: str | None = Field(None, description="Who submitted it, and so cannot decide on it")


Score = float | dict[str, float]


class _Grade(ResponseModel):
    id: str = Field(description="Of the grader, which has logs and a status as a job does")
    state: State
    exit_code: int | None = None
    reason: str | None = Field(None, description="Why it ended so, or why it gave no score")
    attempts: int = 0
    stdout_size: int | None = 0
    stderr_size: int | None = 0
    truncated: bool = False
    network: NetworkReport | None = None
    timings: dict[str, float] = {}
    usage: dict[str, int | float] = {}


class GradeStatus(_Grade):
    """A job's grader. `stdout` and `stderr` are the last of its output as text."""

    stdout: str = ""
    stderr: str = ""


class GradeResult(_Grade):
    """A job's grader, with its whole output."""

    stdout: bytes = b""
    stderr: bytes = b""


class _Job(ResponseModel):
    id: str
    state: State
    tenant: str
    command: str | list[str]
    template: str = Field(description="`NAME@VERSION`")
    priority: int
    cpus: int
    memory: int = Field(description="MiB")
    disk: int = Field(description="MiB")
    labels: dict[str, str] = {}
    batch: str | None = Field(None, description="The id of the batch that it belongs to")
    name: str | None = Field(None, description="What the other jobs of that batch call it")
    needs: list[str] = Field([], description="The ids of all its parents, also by `from` and `job://`")
    group: str | None = None
    waiting: str | None = Field(None, description="Why a queued job has not started")
    exit_code: int | None = Field(None, description="128+N after signal N; null if the command never exited")
    reason: str | None = None
    score: Score | None = Field(None, description="From its grader. Null if that did not run to an exit")
    grade: _Grade | None = None
    rerun: int = Field(0, description="How often its item of the batch had been tried before")
    skipped: bool = Field(
        False, description="It is `cancelled` only because its parents did not meet its `when`"
    )
    stdout_size: int | None = Field(0, description="Bytes stored; null while that is unknown")
    stderr_size: int | None = Field(0, description="Bytes stored; null while that is unknown")
    truncated: bool = Field(False, description="Output went past the log limit, and the rest was dropped")
    artifacts: list[Artifact] = []
    skipped_artifacts: list[SkippedArtifact] = []
    export: Export | None = Field(
        None, description="Where a rule holds its artifacts: only `approved` ones can be downloaded"
    )
    hold: PendingApproval | None = Field(
        None, description="Set while its run or its artifacts wait for a verdict"
    )
    network: NetworkReport | None = Field(None, description="What it tried to reach, if anything")
    attempts: int = 0
    history: list[EndedAttempt] = []
    worker: str | None = None
    vmm: str | None = None
    accel: str | None = None
    start: Literal["pool", "restore", "boot"] | None = None
    snapshot: str | None = Field(None, description="Its frozen VM, where `after` asked for one")
    built: str | None = Field(None, description="The `NAME@VERSION` that a build has made")
    suspensions: int = Field(0, description="How often it was frozen for a more urgent job or a drain")
    traceparent: str | None = None
    webhook: str | None = Field(
        None, description="`pending`, `delivered`, `retrying: WHY` or `abandoned: WHY`"
    )
    created_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None
    timings: dict[str, float] = Field({}, description="Milliseconds per phase")
    usage: dict[str, int | float] = Field({}, description="Of all its attempts so far, without its grader")

    @property
    def done(self) -> bool:
        return self.state in FINAL_STATES

    @computed_field(  # type: ignore[prop-decorator]
        description="A sentence for each thing that it was to deliver and did not: output, an artifact, "
        "its frozen VM or its score. Listings leave out the artifacts"
    )
    @property
    def undelivered(self) -> list[str]:
        output = [OUTPUT_CUT] if self.truncated and not self.built else []  # a build prints only progress
        return [*output, *missing_artifacts(self), *_in_reason(self, VM_NOT_KEPT), *_missing_score(self)]


def _missing_score(job: _Job) -> list[str]:
    if not job.grade or job.score is not None or job.state not in ("succeeded", "failed", "timed_out"):
        return []
    return [f"its grader {job.grade.id} gave no score: {job.grade.reason}"]


def _in_reason(job: _Job, start: str) -> list[str]:
    _, found, rest = (job.reason or "").partition(start)
    return [found + rest.partition(f"; {VM_NOT_KEPT}")[0]] if found and job.done else []


def missing_artifacts(job: _Job) -> list[str]:
    skipped = (each for each in job.skipped_artifacts if each.missing)
    return [
        *(f"the artifact {each.path} is missing: {each.reason}" for each in skipped),
        *_in_reason(job, NOT_ALL_COLLECTED),
        *(["the export of its artifacts was rejected"] if job.export == "rejected" and job.artifacts else []),
    ]


class JobStatus(_Job):
    """A job at one moment. Once it has ended, `stdout` and `stderr` are the last of its output as text."""

    stdout: str = ""
    stderr: str = ""
    grade: GradeStatus | None = Field(None, description="Its grader, if it has one")


class Result(_Job):
    """A job that has ended, with the whole output of its last attempt."""

    stdout: bytes = b""
    stderr: bytes = b""
    grade: GradeResult | None = None


class JobPage(ResponseModel):
    jobs: list[JobStatus]
    next: str | None = Field(None, description="Pass as `cursor` for older jobs; null on the last page")


class CancelledPage(ResponseModel):
    ids: list[str] = Field(description="The jobs that were asked to stop, newest first")
    next: str | None = Field(None, description="Pass as `cursor` to go on; null once all have been seen")


@dataclass(frozen=True, slots=True)
class LogChunk:
    """A piece of output. A `notice` is a line from the fleet, such as a build step or a restart."""

    stream: Literal["stdout", "stderr", "notice"]
    data: bytes
    attempt: int
    cursor: int | None = field(default=None, compare=False)  # of a process: where its `logs` go on after this

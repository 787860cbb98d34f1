"""A job's record: the same fields in Redis and, after retention has moved it, in the object store."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, AliasPath, BaseModel, Field

from sandfleet.errors import HostError
from sandfleet.models.results import EndedAttempt, JobStatus, PendingApproval, Score
from sandfleet.models.sandboxes import HeldChange, OnExpiry, SandboxRollback, SandboxState, SandboxStatus

from ...policy import Grant
from ..accounts.amounts import JobUsage
from ..connection import FORMAT, datetime_of
from ..scheduling.view import StoredLane

_BULK = ("stdout", "stderr", "artifacts", "skipped_artifacts", "network")
_SANDBOX_STATES: dict[str, SandboxState] = {
    "held": "held",
    "frozen": "frozen",
    "lost": "lost",
    "cancelled": "destroyed",
}


def kind_of(job_id: str) -> str:
    return "job" if job_id.startswith("job_") else "sandbox"


def job_prefix(tenant: str, job_id: str) -> str:
    return f"jobs/{tenant}/{job_id}/"


def attempt_prefix(tenant: str, job_id: str, attempt: int, token: str) -> str:
    """With the token in it, an attempt that has lost its job can overwrite nothing of a later one."""
    return f"{job_prefix(tenant, job_id)}{attempt}-{token}/"


class LogPosition(NamedTuple):
    prefix: str
    stored: int  # bytes in the object store; the rest is the tail in Redis


class SandboxLocation(NamedTuple):
    """Where a sandbox runs. The token is that of this run, so a later one on the same worker differs."""

    sandbox: str
    token: str
    worker: str
    address: str


class JobRecord(BaseModel, frozen=True):
    """Of a job or a sandbox. Times are milliseconds on the ledger's clock."""

    id: str
    tenant: str
    state: str
    lane: StoredLane
    lane_name: str = Field(validation_alias=AliasPath("lane"))  # as stored: Lua spells it unlike Python
    created: int
    queued: int
    finished: int | None = None
    not_before: int | None = None  # the end of its delay, or of its pause between two attempts
    attempts: int = 0
    spec: str = Field("", repr=False)  # JSON; empty unless the whole record was read
    actor: str | None = None  # who submitted it
    reason: str | None = None
    webhook: str | None = None
    batch: str | None = None
    item: str | None = None  # what tells it from the other jobs of its batch
    counts_as: str | None = None  # the item of which it is a further run
    let_in: bool = False  # past its batch's cap
    blocked: bool = False  # by its tenant's `max_stored`
    held: str | None = None  # why it needs an approval
    export: str | None = None  # why its artifacts do
    archived: bool = False
    worker: str | None = None
    token: str | None = None  # of the current attempt
    cancel: str | None = None  # why its worker must end that attempt
    live: bool = False  # a sandbox's VM takes calls, or a suspended job's VM runs again
    resources_freed: bool = Field(False, validation_alias="roomless")  # though its worker still stores it
    waits: bool = False  # for its parents, its delay, its group or its volumes
    parent: str | None = None  # the job whose VM it is to start from
    grader: str | None = None
    grades: str | None = None  # the job whose grader it is
    ending: str | None = None  # the state that its command has led to, while its grader decides the rest
    task: str | None = None  # of a graded job: its line and which run of that it is, equal for its reruns
    rerun: int = 0
    skipped: bool = False
    counts_as_failed: bool = False  # it was cancelled though nobody asked for that
    origin: str | None = None  # the snapshot that it first started from
    source: str | None = None  # the one that it starts from next
    snapshot: str | None = None  # the one that it left
    keep_snapshots: float = Field(0, validation_alias="keep")  # milliseconds
    sandbox: bool = False
    on_expiry: OnExpiry = "destroy"
    paused: Literal["memory", "disk"] | None = None
    resuming: bool = False  # its pause has ended, but no `resume` has answered yet
    freezes: int = 0
    changes: int = 0  # of a sandbox, by `set_network` and `reset`
    reset_after: int | None = None  # the last run that a reset has discarded
    unsaved: str | None = None  # set while its volumes lack something: why a save failed, if one did
    verdict: str | None = None  # on its run
    grant_text: str = Field("{}", validation_alias="grant", repr=False)
    keep_unused: Annotated[float, AfterValidator(lambda ms: ms / 1000)] | None = None  # seconds
    address: str = ""  # of its worker
    last_worker: str | None = None
    last_run: str = ""  # the token of the last run that was live
    awaited_since: int | None = Field(None, validation_alias="awaited")  # a lost sandbox's disk
    _stored: dict[str, str]  # the archive keeps every field, also those that only scripts read

    @classmethod
    def parse(cls, stored: dict[str, str]) -> Self:
        record = cls.model_validate(stored)
        record._stored = stored
        return record

    @classmethod
    def from_archive(cls, data: bytes) -> Self:
        stored = json.loads(data)
        if int(stored["format"]) > FORMAT:
            raise HostError(
                f"job {stored['id']} was stored by a newer version of Sandfleet; upgrade this server"
            )
        return cls.parse(stored)

    def to_archive(self, tails: Mapping[int, int]) -> bytes:
        """`tails` has, by attempt, the bytes of a live log that have since been stored too."""
        stored = {**self._stored, "archived": "1"}
        for attempt, more in tails.items():
            token, size = stored[f"log:{attempt}"].split()
            stored[f"log:{attempt}"] = f"{token} {int(size) + more}"
        return json.dumps(stored).encode()

    @property
    def done(self) -> bool:
        return self.finished is not None

    @property
    def command_has_ended(self) -> bool:
        return self.done or self.ending is not None

    @property
    def score(self) -> Score | None:
        score: Score | None = json.loads(self._stored.get("score", "null"))
        return score

    @property
    def size(self) -> int:
        return sum(len(value.encode()) for value in self._stored.values())

    @property
    def grant(self) -> Grant:
        return Grant.model_validate_json(self.grant_text)

    @property
    def held_change(self) -> HeldChange | None:
        stored = self._stored
        if "change" not in stored or self.done:
            return None
        decided = {"number": stored["change_number"], "verdict": stored.get("change_verdict")}
        return HeldChange.model_validate(json.loads(stored["change"]) | decided)

    @property
    def approved_changes(self) -> list[HeldChange]:
        """The latest few, without their numbers."""
        texts = json.loads(self._stored.get("approved_changes", "[]"))
        return [HeldChange.model_validate(json.loads(text) | {"number": 0}) for text in texts]

    @property
    def after(self) -> str | None:
        """Release 0.1.0 kept it only in the spec, which an archived record always has."""
        return json.loads(self.spec).get("after") if self.spec else self._stored.get("after")

    @property
    def name(self) -> str | None:
        return self._summary.get("name")

    def hold(self, export: str | None = "held") -> PendingApproval | None:
        """What waits for a verdict now. `export` is the one on its artifacts."""
        if self.state == "held":
            return PendingApproval(what="run", reason=self.held or "", actor=self.actor)
        if self.export and export == "held" and self.done and self.has_result:
            return PendingApproval(what="artifacts", reason=self.export, actor=self.actor)
        return None

    @property
    def labels(self) -> dict[str, str]:
        return dict(self._summary["labels"])

    @property
    def uploads(self) -> dict[str, str]:
        """The object that has each, by its SHA-256."""
        return dict(json.loads(self._stored.get("uploads", "{}")))

    @property
    def artifact_list(self) -> str | None:
        """The object that lists its artifacts, where they are too many for the record."""
        return self._result.get("artifact_list")

    @property
    def has_result(self) -> bool:
        """False while its last attempt runs, and if that attempt's worker was lost."""
        return bool(self._result)

    @property
    def has_artifacts(self) -> bool:
        return bool(self._result.get("artifacts") or self.artifact_list)

    # These two can be large, and most readers need neither.
    @cached_property
    def _summary(self) -> dict[str, Any]:
        return dict(json.loads(self._stored["summary"]))

    @cached_property
    def _result(self) -> dict[str, Any]:
        return dict(json.loads(self._stored.get("result", "{}")))

    def ended(self, attempt: int) -> EndedAttempt | None:
        found = self._stored.get(f"ended:{attempt}")
        return EndedAttempt.model_validate_json(found) if found else None

    def log(self, attempt: int) -> LogPosition | None:
        if not (found := self._stored.get(f"log:{attempt}")):
            return None
        token, stored = found.split()
        return LogPosition(attempt_prefix(self.tenant, self.id, attempt, token), int(stored))

    @property
    def log_bytes(self) -> int:
        """In the object store, of all its attempts."""
        return sum(log.stored for attempt in range(1, self.attempts + 1) if (log := self.log(attempt)))

    def status(self, *, brief: bool = False, **more: Any) -> JobStatus:
        stored = self._stored
        history = [ended for attempt in range(1, self.attempts + 1) if (ended := self.ended(attempt))]
        last = history[-1] if history and self.done else None
        result = self._result if self.command_has_ended else {}
        size = None if self.attempts else 0
        return JobStatus.model_validate(
            {
                **{
                    name: getattr(self, name)
                    for name in ("id", "tenant", "state", "batch", "snapshot", "skipped", "score", "rerun")
                },
                "built": stored.get("built"),
                "grade": self.grader and self._graded(brief),
                **_times(stored, "created", "started", "finished"),
                "attempts": self.attempts,
                "history": history,
                "worker": self.worker or (last and last.worker),
                "exit_code": last.exit_code if last and last.outcome == self.state else None,
                "reason": self.reason or None,
                "webhook": self.webhook and stored.get("webhook_state", "pending"),
                "export": self.export and "held",
                "hold": self.hold(more.get("export", "held")),
                "suspensions": stored.get("suspensions", 0),
                "stdout_size": size,
                "stderr_size": size,
                **self._summary,
                **(_without_bulk(result) if brief else result),
                "usage": self._usage("used", result),
                **more,
            }
        )

    def _usage(self, field: str, result: Mapping[str, Any]) -> dict[str, int | float]:
        """The last attempt's readings, under the totals of all. Release 0.1.0 kept no totals."""
        totals = JobUsage.parse(self._stored[field]).public() if field in self._stored else {}
        return {**result.get("usage", {}), **totals}

    def _graded(self, brief: bool) -> dict[str, Any]:
        grade = self._grade(brief)
        return grade | {"usage": self._usage("grade_used", grade)}

    def _grade(self, brief: bool) -> dict[str, Any]:
        if not (ended := json.loads(self._stored.get("grade", "{}"))):
            if self.done:
                return {"id": self.grader, "state": "cancelled", "reason": f"the job is {self.state}"}
            return {"id": self.grader, "state": "running" if self.ending else "queued"}
        result = json.loads(self._stored["grade_result"])
        sizes = dict.fromkeys(("stdout_size", "stderr_size"), None if ended["attempts"] else 0)
        return {"id": self.grader, **sizes, **(_without_bulk(result) if brief else result), **ended}

    @property
    def sandbox_state(self) -> SandboxState:
        """It counts as running until its freeze is durable."""
        return _SANDBOX_STATES.get(self.state, "running" if self.live else "queued")

    def sandbox_status(self, waiting: str | None = None) -> SandboxStatus:
        stored, rollback = self._stored, None
        if found := json.loads(stored.get("rollback", "{}")):
            times = {at: datetime_of(found[at]) for at in ("at", "snapshot_at") if at in found}
            rollback = SandboxRollback.model_validate(found | times)
        return SandboxStatus.model_validate(
            {
                **self._summary,
                **{name: stored.get(name) for name in ("id", "tenant", "vmm", "accel", "start")},
                **_times(stored, "created", "expires", "finished", "rescued"),
                "state": self.sandbox_state,
                "waiting": waiting or self.awaited_disk,
                "on_expiry": self.on_expiry,
                "paused": None if self.done else self.paused,
                "rollback": rollback,
                "network": self.grant.network,
                "hold": self.hold(None),
                "held_change": self.held_change,
                "keep_unused": self.keep_unused,
                "reason": self.reason or (rollback and f"it {rollback}"),
                "snapshot": self.source,
                "worker": self.last_worker,
                "usage": self._usage("used", {}),
                "webhook": self.webhook and stored.get("webhook_state", "pending"),
            }
        )

    @property
    def awaited_disk(self) -> str | None:
        """Says where the disk of a lost sandbox is, until it is rescued."""
        if self.state != "lost" or self.awaited_since is None:
            return None
        worker = f"worker {self.last_worker}" if self.last_worker else "its worker"
        return f"{worker} has its disk, and has not stored it yet"

    @property
    def location(self) -> SandboxLocation | None:
        if self.state == "running" and self.live and self.token and self.worker:
            return SandboxLocation(self.id, self.token, self.worker, self.address)
        return None


def _without_bulk(result: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in result.items() if name not in _BULK}


def _times(stored: Mapping[str, str], *names: str) -> dict[str, datetime]:
    return {f"{name}_at": datetime_of(stored[name]) for name in names if name in stored}

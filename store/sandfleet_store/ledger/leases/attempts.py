"""A worker's side of a job. Every write carries the attempt's token, and fails once that is not current."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from sandfleet.models.fleet import TenantRules
from sandfleet.models.results import Score
from sandfleet.models.sandboxes import SandboxSpec
from sandfleet.models.spec.grading import GraderSpec
from sandfleet.models.spec.job import JobSpec
from sandfleet.models.spec.machine import MachineSpec
from sandfleet.models.templates import BuildSpec

from ...policy import Grant
from ..accounts.tenants import read_rules
from ..connection import LedgerSection
from ..jobs.record import attempt_prefix
from ..storage.shared_builds import StockPin

FAULT = "fault"


@dataclass(frozen=True)
class Origin:
    """The snapshot that an attempt's VM starts from."""

    manifest: str
    own: bool  # this very job or sandbox going on, and not a copy of another
    disk_only: bool


class HeldVersion(NamedTuple):
    """A version of one of its tenant's templates."""

    id: str
    document: str


class MountedVersion(NamedTuple):
    """The version of a volume that an attempt starts with."""

    volume: str  # another's, for the `fallback` of a cache
    document: str


class GradedJob(NamedTuple):
    id: str
    state: str  # that its command has led to
    cwd: str | None = None  # None for a service's own


Spec = TypeVar("Spec", bound=MachineSpec, covariant=True)


@dataclass(frozen=True)
class Claim(Generic[Spec]):
    job: str
    attempt: int
    token: str
    tenant: str
    spec: Spec
    template: str  # pinned
    traceparent: str | None
    uploads: dict[str, str]  # object keys by SHA-256
    waited: float
    origin: Origin | None = None
    last_try: bool = True  # a non-zero exit will not be retried
    has_faults_left: bool = False  # it runs again after a fault of the fleet
    first_token: str | None = None  # of the claim that began the attempt, which names its objects
    log_size: int = 0  # stored before a suspension
    templates: Mapping[str, HeldVersion] = field(default_factory=dict)  # by NAME@VERSION
    rules: TenantRules = field(default_factory=TenantRules)  # the tenant's, as they are now
    stock: StockPin | None = None
    # By name, of those of its volumes that exist. None for one that has never been saved.
    volumes: Mapping[str, MountedVersion | None] = field(default_factory=dict)
    graded: GradedJob | None = None  # for a grader
    has_inputs: bool = False  # a sandbox that was reset to a snapshot, which has them as they were then
    changed: bool = False  # a sandbox whose `spec` is no longer as it was submitted
    trace: str | None = None  # the span of the request that has queued it

    @property
    def resumes(self) -> bool:
        """It goes on from a snapshot of its own."""
        return bool(self.origin and self.origin.own)

    @property
    def prefix(self) -> str:
        return attempt_prefix(self.tenant, self.job, self.attempt, self.first_token or self.token)


@dataclass(frozen=True)
class Outcome:
    state: str  # a final state, or FAULT
    reason: str | None = None
    exit_code: int | None = None
    lasting: bool = False  # a fault that this host would repeat, such as a full disk
    anywhere: bool = False  # a fault that is not this host's, such as a damaged snapshot
    by_tenant: bool = False  # a fault that a tenant may have caused, though a broken host can too
    returned: bool = False  # a fault that costs the job nothing: its worker stopped before it had begun


@dataclass(frozen=True)
class AttemptReport:
    """What an attempt leaves besides its outcome."""

    result: Mapping[str, Any]  # fields of a JobStatus
    log_size: int = 0
    counts: Mapping[str, int] = field(default_factory=dict)
    version: Mapping[str, object] | None = None  # a build's `name`, `document`, `details`, `tags`, `current`
    score: Score | None = None  # a grader's
    cwd: str | None = None  # for its grader


class Attempts(LedgerSection):
    async def claim(
        self, job: str, attempt: int, lease: str, token: str, replicas: int | None = 0
    ) -> Claim[Any] | None:
        """None for a delivery that is stale or doubled."""
        asking = {"id": job, "attempt": attempt, "lease": lease, "token": token}
        found = await self._run("attempts/claim", **asking)
        if found and replicas != 0 and json.loads(found["spec"]).get("max_faults") == 0:
            # A failover that lost this claim would start the job a second time.
            found = await self._connection.run_replicated(replicas, "attempts/claim", **asking)
        if found is None:
            return None
        summary = json.loads(found["summary"])
        first_token, log_size = (found["log"] or f"{token} 0").split()
        kind = SandboxSpec if "sandbox" in found else BuildSpec if found["builds"] else JobSpec
        graded = GradedJob(**found["graded"]) if "graded" in found else None
        spec = (GraderSpec if graded else kind).model_validate_json(found["spec"])
        if found["changed"] and isinstance(spec, SandboxSpec):
            spec = Grant.model_validate_json(found["changed"]).applied_to(spec)
        return Claim(
            job,
            attempt,
            token,
            tenant=found["tenant"],
            spec=spec.model_copy(update={"cwd": graded.cwd}) if graded and graded.cwd else spec,
            graded=graded,
            template=summary["template"],
            traceparent=summary["traceparent"],
            trace=found.get("trace"),
            uploads=dict(json.loads(found["uploads"])),
            waited=max(found["waited"], 0) / 1000,
            origin=Origin(**found["origin"]) if "origin" in found else None,
            has_inputs=found["has_inputs"],
            changed=bool(found["changed"]),
            last_try=found["last_try"],
            has_faults_left=found["has_faults_left"],
            first_token=first_token,
            log_size=int(log_size),
            stock=StockPin(*found["stock"]),
            rules=read_rules(found["rules"]),
            templates={ref: HeldVersion(*held) for ref, held in dict(found["templates"]).items()},
            volumes={
                name: MountedVersion(*held) if held else None for name, held in dict(found["volumes"]).items()
            },
        )

    async def append_log(self, job: str, token: str, stored: int, offset: int, data: bytes) -> int | None:
        """Return the length of the tail that follows `stored` bytes, or None if the attempt is over."""
        length: int | None = await self._run(
            "attempts/append_log", data, id=job, token=token, stored=stored, offset=offset
        )
        return length

    async def free_resources(self, job: str, token: str) -> None:
        """Its VM is saved and gone, though the snapshot is not stored yet."""
        await self._run("attempts/free_resources", id=job, token=token)

    async def mark_preemptible(self, job: str, token: str) -> None:
        """It may be frozen for a more urgent job."""
        await self._run("attempts/mark_preemptible", id=job, token=token)

    async def unmark_preemptible(self, job: str, token: str) -> None:
        """It can be frozen no longer."""
        await self._run("attempts/unmark_preemptible", id=job, token=token)

    async def suspend(self, job: str, token: str, report: AttemptReport) -> bool:
        """Queue it to go on from the snapshot just published."""
        result = json.dumps(report.result)
        return bool(await self._run("attempts/suspend", result, id=job, token=token, stored=report.log_size))

    async def commit(
        self, job: str, token: str, outcome: Outcome, report: AttemptReport | None = None
    ) -> bool:
        """False if the attempt is over already, perhaps by an earlier try of this call."""
        # A reason may quote a guest, whose text can be of any length and need not be UTF-8.
        reason = outcome.reason and outcome.reason[:2000].encode(errors="replace").decode()
        result, report = json.dumps(report.result) if report else "", report or AttemptReport({})
        asked = vars(outcome) | {"outcome": outcome.state, "reason": reason}
        asked |= {"stored": report.log_size, "version": report.version, "counts": report.counts}
        asked |= {"score": None if report.score is None else json.dumps(report.score), "cwd": report.cwd}
        return bool(await self._run("attempts/commit", result, id=job, token=token, **asked))

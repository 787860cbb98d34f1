"""A job or a sandbox on its way into the ledger."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

from sandfleet.models.sandboxes import SandboxSpec
from sandfleet.models.spec.grading import GraderSpec
from sandfleet.models.spec.job import JobSpec
from sandfleet.models.spec.machine import MachineSpec
from sandfleet.models.templates import BuildSpec

from ...policy import Grant
from ..accounts.audit import details
from ..connection import FORMAT, ms, new_id
from ..scheduling.view import LaneKey
from .record import JobRecord

REQUEST_MEMORY = 15 * 60.0
_SANDBOX_FAULTS = 2  # further tries to start or resume one
_SHOWN = {"command", "priority", "cpus", "memory", "disk", "labels", "idle_timeout", "name", "group"}
# During an upgrade, older workers refuse a field that is new to them. So these are stored only if used.
_STORED_IF_USED = (
    "when",
    "name",
    "needs",
    "group",
    "supersede",
    "delay",
    "queue_timeout",
    "volumes",
    "grade",
)
_OF_SANDBOXES_IF_USED = ("inputs", "files", "idempotency_key", "webhook")
_NOT_FOR_WORKERS = {"on_expiry"}  # the record has it


@dataclass(frozen=True)
class SubmitSettings:
    """What the operator's settings add to a submit."""

    backoff: float = 1.0
    idempotency_window: float = 7 * 86400.0
    replicas: int | None = 0
    keep_snapshots: float = 7 * 86400.0
    keep_jobs: float = 30 * 86400.0
    keep_sandboxes: float = 30 * 86400.0


@dataclass(frozen=True)
class StartSource:
    """What `from` stands for: a snapshot, a job that may yet leave one, or a job and the one it left."""

    snapshot: str | None = None
    parent: str | None = None


class Ending(NamedTuple):
    """How a parent has ended, for one whose record has left the ledger. `ending_of` reads the others'."""

    state: str
    finished: int | None
    snapshot: str | None
    after: str | None
    counts_as_failed: bool
    export: bool

    @classmethod
    def of(cls, job: JobRecord) -> Self:
        export = bool(job.export) and job.has_result
        return cls(job.state, job.finished, job.snapshot, job.after, job.counts_as_failed, export)


@dataclass(frozen=True)
class PolicyDecision:
    """Who asked, and what the tenant's policy made of it."""

    actor: str | None = None
    grant: Grant = field(default_factory=Grant)
    held: str | None = None  # why it waits for an approval
    export: str | None = None  # why its artifacts will
    noted: Mapping[str, Any] = field(default_factory=dict)  # for the audit trail


def _kind_fields(spec: MachineSpec, settings: SubmitSettings) -> dict[str, Any]:
    shared = {"uploads": spec.uploads, "webhook": spec.webhook}
    shared |= {"sources": json.dumps(spec.sources) if spec.sources else None}
    if isinstance(spec, SandboxSpec):
        own: dict[str, Any] = {"sandbox": 1, "retries": 0, "max_faults": _SANDBOX_FAULTS}
        own["lifetime" if spec.lifetime else "keep_unused"] = ms(spec.lifetime or settings.keep_sandboxes)
        own["on_expiry"] = None if spec.on_expiry == "destroy" else spec.on_expiry
        own["keyed"] = once_key(spec, None)
        return {"id": new_id("sbx"), **shared, "lifetime": ms(settings.keep_sandboxes), **own}
    assert isinstance(spec, JobSpec)
    own = spec.model_dump(include={"retries", "max_faults", "after", "when", "name", "group"})
    own |= {name: ms(seconds) for name in ("delay", "queue_timeout") if (seconds := getattr(spec, name))}
    own["supersede"] = spec.supersede or None
    builds = 1 if isinstance(spec, BuildSpec) else None
    return {"id": new_id("job"), **shared, "builds": builds, **own}


def once_key(spec: MachineSpec, request_id: str | None) -> str | None:
    if spec.idempotency_key:
        return f"{'sandbox' if isinstance(spec, SandboxSpec) else 'key'}:{spec.idempotency_key}"
    return request_id and f"request:{request_id}"


@dataclass(frozen=True)
class Submission:
    spec: MachineSpec
    template: str  # pinned
    source: StartSource = field(default_factory=StartSource)
    admission: PolicyDecision = field(default_factory=PolicyDecision)
    versions: Mapping[str, str] | None = None  # of its tenant's templates: ids by NAME@VERSION
    given: MachineSpec | None = None  # before it inherited anything
    request_id: str | None = None
    traceparent: str | None = None  # for its command and its webhook
    trace: str | None = None  # the span that its attempts go under
    occurrence: int | None = None  # tells it from the equal jobs of its batch
    input_versions: Sequence[str | None] = ()  # of its `s3://` inputs; None where that is not known
    endings: Mapping[str, Ending] = field(default_factory=dict)  # of its archived parents
    rerun: int = 0  # earlier tries of its item
    line: str | None = None  # the content of an item, with its parents' names instead of their ids
    maker: str | None = None  # a build may replace only a template that this one made
    grader: "Submission | None" = None

    @cached_property
    def parents(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (self.source.parent, *self.spec.parents))))

    @property
    def text(self) -> str:
        """The spec as it is stored."""
        newer = _STORED_IF_USED + _OF_SANDBOXES_IF_USED * isinstance(self.spec, SandboxSpec)
        unused = {name for name in newer if not getattr(self.spec, name, None)}
        return self.spec.model_dump_json(exclude=unused | _NOT_FOR_WORKERS)

    @cached_property
    def summary(self) -> str:
        """The part of it that listings show."""
        shown = self.spec.model_dump(include=_SHOWN, exclude_none=True)
        shown |= {"needs": self.parents} if self.parents else {}
        return json.dumps({**shown, "template": self.template, "traceparent": self.traceparent})

    @property
    def texts(self) -> list[str]:
        """For the script `submit`."""
        return [self.text, self.summary, *(self.grader.texts if self.grader else ())]

    def lane(self, tenant: str) -> str:
        spec = self.spec
        shape = spec.cpus, spec.memory, spec.disk
        return LaneKey(spec.priority, tenant, self.template, *shape, network=bool(spec.network)).encode()

    def arguments(self, tenant: str, settings: SubmitSettings) -> dict[str, Any]:
        """For the script `submit`."""
        spec, admission, content = self.spec, self.admission, (self.given or self.spec).content
        kind_fields, grant = _kind_fields(spec, settings), admission.grant
        once = once_key(spec, self.request_id)
        remember = settings.idempotency_window if once and once.startswith("key:") else REQUEST_MEMORY
        if admission.export:
            grant = grant.model_copy(update={"held_by": kind_fields["id"]})
        arguments = {
            "format": FORMAT,
            **kind_fields,
            "actor": admission.actor,
            "grant": grant.model_dump_json(exclude_defaults=True),
            "versions": json.dumps(self.versions) if self.versions else None,
            "held": admission.held,
            "export": admission.export,
            "noted": details(admission.noted),
            **vars(self.source),
            **self._waiting_fields(),
            "lane": self.lane(tenant),
            **{name: getattr(spec, name) for name in ("cpus", "memory", "disk")},
            "disk_only": 1 if spec.disk_only else None,
            "keep": ms(settings.keep_snapshots),
            "backoff": ms(settings.backoff),
            "once": once,
            "content": content,
            "remember": ms(remember),
            **self._item_fields(content),
            "unchecked": None in self.input_versions or None,
            "rerun": self.rerun or None,
            "maker": self.maker,
            "trace": self.trace,
        }
        if self.grader:
            grade = self.grader._grader_arguments(kind_fields["id"], tenant, settings)
            run = kind_fields["id"] if self.occurrence is None else self.occurrence
            arguments |= {"grade": grade, "grader": grade["id"], "task": f"{self.line or content} {run}"}
        return {name: value for name, value in arguments.items() if value is not None}

    def _grader_arguments(self, job: str, tenant: str, settings: SubmitSettings) -> dict[str, Any]:
        """It takes the job's artifacts, or starts from its VM, as a later job of a pipeline would."""
        assert isinstance(self.spec, GraderSpec)
        more = {"grades": job, "waits": 1, "sources": json.dumps([job])}
        more |= {"parent": job} if self.spec.sees != "artifacts" else {}
        more |= {"disk_only": 1} if self.spec.sees == "files" else {}
        return self.arguments(tenant, settings) | more

    def _waiting_fields(self) -> dict[str, Any]:
        spec, parents = self.spec, self.parents
        mounts = [each.model_dump(exclude={"path"}, exclude_none=True) for each in spec.volumes]
        waits = (
            parents
            or mounts
            or self.source.snapshot
            or getattr(spec, "group", None)
            or getattr(spec, "delay", None)
        )
        endings = {
            job: {name: value for name, value in ending._asdict().items() if value}
            for job, ending in self.endings.items()
        }
        return {
            "waits": 1 if waits else None,
            "parents": parents or None,
            "first_parent": parents[0] if parents else None,
            "endings": endings or None,
            "volumes": json.dumps(mounts) if mounts else None,
        }

    def _item_fields(self, content: str) -> dict[str, str]:
        """All runs of one line count as one item, whatever their parents' ids."""
        if self.occurrence is None:
            return {}
        item = self._item(content) + (f".{self.rerun}" if self.rerun else "")
        return {"item": item, "counts_as": self._item(self.line or content)}

    def _item(self, content: str) -> str:
        graded_on = [self.grader.template] if self.grader else []
        facts = " ".join(
            map(str, (content, self.template, self.occurrence, *self.input_versions, *graded_on))
        )
        return hashlib.sha256(facts.encode()).hexdigest()[:24]

"""Jobs as their owners see them: submit, read, list, cancel."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sandfleet._errors import Conflict, InvalidRequest, QuotaExceeded
from sandfleet._sandbox_models import SandboxSpec
from sandfleet._spec import JobSpec, MachineSpec
from sandfleet._templates import BuildSpec

from ..policy import Grant
from .audit import details
from .connection import FORMAT, Connection, key, ms, new_id
from .record import Record
from .view import LaneKey

# Every pass of the scheduler reads every lane, so one tenant must not be able to make them without bound.
MAX_LANES = 1000
_REQUEST_MEMORY = 15 * 60.0
_RETRY_AFTER = 2.0
_SANDBOX_FAULTS = 2  # further tries to start or resume one
_SHOWN = {"command", "priority", "cpus", "memory", "disk", "labels", "idle_timeout"}


@dataclass(frozen=True)
class Terms:
    """What the operator's settings add to a submit."""

    backoff: float = 1.0
    idempotency_window: float = 7 * 86400.0
    replicas: int = 0
    keep_snapshots: float = 7 * 86400.0


@dataclass(frozen=True)
class Source:
    """What `from` stands for: a snapshot, a job that may yet leave one, or a job and the one it left."""

    snapshot: str | None = None
    parent: str | None = None


@dataclass(frozen=True)
class Admission:
    """Who asked, and what the tenant's policy made of it."""

    actor: str | None = None
    grant: Grant = field(default_factory=Grant)
    held: str | None = None  # why it waits for an approval
    export: str | None = None  # why its artifacts will
    noted: Mapping[str, Any] = field(default_factory=dict)  # for the audit trail


def _particulars(spec: MachineSpec) -> dict[str, Any]:
    if isinstance(spec, SandboxSpec):
        own = {"sandbox": 1, "lifetime": ms(spec.lifetime), "retries": 0, "max_faults": _SANDBOX_FAULTS}
        return {"id": new_id("sbx"), "uploads": [], **own}
    assert isinstance(spec, JobSpec)
    own = spec.model_dump(include={"retries", "max_faults", "webhook"})
    return {
        "id": new_id("job"),
        "uploads": spec.uploads,
        "builds": 1 if isinstance(spec, BuildSpec) else None,
        **own,
    }


def _content(spec: MachineSpec) -> str:
    # Without the defaults, a field that a later version adds does not turn a repeat into a conflict.
    given = spec.model_dump(mode="json", exclude_defaults=True)
    return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:32]


def _once(spec: MachineSpec, request_id: str | None) -> str | None:
    if isinstance(spec, JobSpec) and spec.idempotency_key:
        return f"key:{spec.idempotency_key}"
    return request_id and f"request:{request_id}"


class Jobs:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def submit(
        self,
        tenant: str,
        spec: MachineSpec,
        template: str,
        terms: Terms,
        *,
        request_id: str | None = None,
        traceparent: str | None = None,
        source: Source = Source(),
        admission: Admission = Admission(),
        versions: Mapping[str, str] | None = None,  # of its tenant's templates: ids by NAME@VERSION
        given: MachineSpec | None = None,  # before it inherited anything
    ) -> Record | str:
        """Queue a job on the pinned `template`. Return its record, or the id of the job that this repeats."""
        once = _once(spec, request_id)
        remember = terms.idempotency_window if once and once.startswith("key:") else _REQUEST_MEMORY
        summary = json.dumps(
            {**spec.model_dump(include=_SHOWN), "template": template, "traceparent": traceparent}
        )
        particulars, grant = _particulars(spec), admission.grant
        if admission.export:
            grant = grant.model_copy(update={"held_by": particulars["id"]})
        reply = await self._connection.run_replicated(
            terms.replicas,
            "submit",
            spec.model_dump_json(),
            summary,
            format=FORMAT,
            **particulars,
            actor=admission.actor,
            grant=grant.model_dump_json(exclude_defaults=True),
            versions=json.dumps(versions) if versions else None,
            held=admission.held,
            export=admission.export,
            noted=details(admission.noted),
            **vars(source),
            tenant=tenant,
            lane=LaneKey(
                spec.priority, tenant, template, spec.cpus, spec.memory, spec.disk, network=bool(spec.network)
            ).encode(),
            **spec.model_dump(include={"cpus", "memory", "disk"}),
            disk_only=1 if spec.disk_only else None,
            keep=ms(terms.keep_snapshots),
            backoff=ms(terms.backoff),
            once=once,
            content=_content(given or spec),
            remember=ms(remember),
            max_lanes=MAX_LANES,
        )
        _raise_refusal(reply, tenant)
        if "created" not in reply:
            return str(reply["id"])
        if not reply["plain"] and (stored := (await self.read(tenant, [reply["id"]])).get(reply["id"])):
            return stored
        fields = {"id": reply["id"], "tenant": tenant, "state": "queued", "attempts": "0", "summary": summary}
        return Record({**fields, "created": str(reply["created"])})

    async def repeated_by(self, tenant: str, spec: MachineSpec, request_id: str | None) -> str | None:
        """The id of the job that a submit of this would repeat."""
        if not (once := _once(spec, request_id)):
            return None
        with self._connection.redis() as redis:
            job, _, content = (await redis.get(key("once", tenant, once)) or b"").decode().partition(" ")
        return str(job) if content == _content(spec) else None

    async def made_by(self, tenant: str, request_id: str) -> str | None:
        """The id that an earlier submit with this request id got."""
        with self._connection.redis() as redis:
            found = await redis.get(key("once", tenant, "request", request_id))
        return str(found.decode().split()[0]) if found else None

    async def read(
        self,
        tenant: str | None,
        ids: Sequence[str],
        *,
        ended: bool = False,
        without: Sequence[str] = ("spec",),
    ) -> dict[str, Record | None]:
        """The tenant's jobs among `ids`. With `ended`, one that has not ended is None."""
        found = await self._connection.run("read_jobs", tenant=tenant, ids=ids, ended=ended, without=without)
        return {job_id: Record(fields) if fields else None for job_id, fields in dict(found).items()}

    async def newest(
        self, tenant: str, before: int | None, most: int, index: str = "jobs"
    ) -> list[tuple[str, int]]:
        """Ids of `jobs`, `sandboxes` or `snapshots`, with their sequence numbers, newest first."""
        with self._connection.redis() as redis:
            highest = "+inf" if before is None else f"({before}"
            found = await redis.zrevrangebyscore(
                key(index, tenant), highest, "-inf", 0, most, withscores=True
            )
        return [(job_id.decode(), int(seq)) for job_id, seq in found]

    async def cancel(
        self, tenant: str, job_id: str, reason: str = "cancelled on request", *, actor: str | None = None
    ) -> None:
        await self._connection.run("cancel", tenant=tenant, id=job_id, reason=reason, actor=actor)

    async def tail(self, job_id: str, attempt: int, offset: int, stored: int) -> bytes | None:
        """The live log from `offset`, or None if the stored part has grown past `stored` meanwhile."""
        with self._connection.redis() as redis:
            both = redis.pipeline(transaction=True).hget(key("job", job_id), f"log:{attempt}")
            place, data = await both.getrange(key("tail", job_id, attempt), offset - stored, -1).execute()
        return bytes(data) if place and int(place.split()[1]) == stored else None

    async def to_archive(self, older_than: float, keep: int, most: int) -> list[str]:
        """Finished jobs, oldest first, that are past their time or beyond the newest `keep`."""
        with self._connection.redis() as redis:
            seconds, microseconds = await redis.time()
            old = await redis.zcount(key("finished"), "-inf", ms(seconds + microseconds / 1e6 - older_than))
            take = min(max(old, await redis.zcard(key("finished")) - keep), most)
            return (
                [job_id.decode() for job_id in await redis.zrange(key("finished"), 0, take - 1)]
                if take
                else []
            )

    async def forget(self, ids: Sequence[str]) -> None:
        await self._connection.run("forget", ids=ids)


def _raise_refusal(reply: dict[str, object], tenant: str) -> None:
    match reply.get("refused"):
        case "conflict":
            raise Conflict(f"this idempotency key belongs to job {reply['id']}, whose content is different")
        case "upload":
            raise InvalidRequest(
                f"there is no upload {reply['sha256']}; send it to PUT /v1/uploads/{{sha256}}"
            )
        case "template":
            raise InvalidRequest(f"the template {reply['ref']} has just been removed")
        case "queued":
            raise QuotaExceeded(
                f"tenant {tenant} has {reply['count']} queued jobs, which is all that its quota allows",
                retry_after=_RETRY_AFTER,
            )
        case "lanes":
            raise QuotaExceeded(
                f"tenant {tenant} has {MAX_LANES} combinations of priority, template and size queued, "
                "which is the limit",
                retry_after=_RETRY_AFTER,
            )

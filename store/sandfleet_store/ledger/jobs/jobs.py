"""Jobs as their owners see them: submit, read, list, cancel."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sandfleet.errors import (
    Conflict,
    InvalidRequest,
    NotFound,
    QuotaExceeded,
    SandfleetError,
    TooLarge,
    Unavailable,
)
from sandfleet.models.batches import MAX_ITEMS
from sandfleet.models.spec.job import MAX_NEEDS, JobSpec
from sandfleet.models.spec.machine import MachineSpec

from ..accounts.space import quota_error
from ..connection import LedgerSection, key, ms
from .record import JobRecord, kind_of
from .submission import Submission, SubmitSettings, once_key

# Every pass of the scheduler reads every lane, so one tenant must not be able to make them without bound.
MAX_LANES = 1000
_RETRY_AFTER = 2.0
_AT_ONCE = 100  # jobs in one script, during which Redis serves nobody else


class ArchivedJobs(NamedTuple):
    """What jobs that leave the ledger have in the object store."""

    list: str  # the object that names them
    last: int  # when the last of them ended
    sizes: Mapping[str, int]


class Accepted(NamedTuple):
    id: str
    created: int | None = None  # None where it repeats an earlier job
    plain: bool = False  # simply queued, so that its record holds nothing that the caller does not know


class Jobs(LedgerSection):
    async def enter(self, tenant: str, submission: Submission, settings: SubmitSettings) -> JobRecord | str:
        """Queue a job or a sandbox. Return its record, or the id of the one that this repeats."""
        [reply] = await self.submit_all(tenant, [submission], settings)
        if isinstance(reply, SandfleetError):
            raise reply
        if reply.created is None:
            return reply.id
        if not reply.plain and (stored := await self.find(tenant, reply.id)):
            return stored
        fields = {"id": reply.id, "tenant": tenant, "state": "queued", "summary": submission.summary}
        fields |= dict.fromkeys(("created", "queued"), str(reply.created)) | {"lane": submission.lane(tenant)}
        if webhook := submission.spec.webhook:
            fields["webhook"] = webhook
        return JobRecord.parse(fields)

    async def submit_all(
        self,
        tenant: str,
        submissions: Sequence[Submission],
        settings: SubmitSettings,
        batch: str | None = None,
    ) -> list[Accepted | SandfleetError]:
        """A reply for each, up to the first that is refused."""
        replies: list[dict[str, Any]] = []
        for some in _in_scripts(submissions):
            replies += await self._connection.run_replicated(
                settings.replicas,
                "jobs/submit",
                *(text for each in some for text in each.texts),
                jobs=[each.arguments(tenant, settings) for each in some],
                tenant=tenant,
                batch=batch,
                max_lanes=MAX_LANES,
                max_items=MAX_ITEMS,
                keep_jobs=ms(settings.keep_jobs),
            )
            if "refused" in replies[-1]:
                break
        return [_refusal(each, tenant) if "refused" in each else Accepted(**each) for each in replies]

    async def conflict(self, tenant: str, spec: JobSpec) -> SandfleetError | None:
        """The refusal that its idempotency key would meet."""
        job, content = await self._remembered(tenant, once_key(spec, None))
        return _conflict(job) if job and content != spec.content else None

    async def repeated_by(self, tenant: str, spec: MachineSpec, request_id: str | None) -> str | None:
        """The id of the job that a submit of this would repeat."""
        job, content = await self._remembered(tenant, once_key(spec, request_id))
        return job if content == spec.content else None

    async def made_by(self, tenant: str, request_id: str) -> str | None:
        """The id that an earlier submit with this request id got."""
        return (await self._remembered(tenant, f"request:{request_id}"))[0] or None

    async def _remembered(self, tenant: str, once: str | None) -> tuple[str, str]:
        found = once and await self._call("GET", key("once", tenant, once))
        job, _, content = (found or "").partition(" ")
        return job, content

    async def read(
        self,
        tenant: str | None,
        ids: Sequence[str],
        *,
        ended: bool = False,
        without: Sequence[str] = ("spec",),
    ) -> dict[str, JobRecord | None]:
        """The tenant's jobs among `ids`. With `ended`, one that has not ended is None."""
        found = await self._run("jobs/read", tenant=tenant, ids=ids, ended=ended, without=without)
        return {job_id: JobRecord.parse(fields) if fields else None for job_id, fields in dict(found).items()}

    async def find(self, tenant: str | None, job_id: str, *, whole: bool = False) -> JobRecord | None:
        """With `whole`, it has its spec."""
        return (await self.read(tenant, [job_id], without=() if whole else ("spec",))).get(job_id)

    async def cancel(
        self, tenant: str, job_id: str, reason: str = "cancelled on request", *, actor: str | None = None
    ) -> None:
        await self._run("jobs/cancel", tenant=tenant, id=job_id, reason=reason, actor=actor)

    async def tether(self, job_id: str, holder: str, grace: float | None = None) -> bool:
        """Hold a job, or let it be cancelled after `grace`. False if it has ended."""
        return bool(await self._run("jobs/tether", id=job_id, holder=holder, grace=grace and ms(grace)))

    async def tail(self, job_id: str, attempt: int, offset: int, stored: int) -> bytes | None:
        """The live log from `offset`, or None if the stored part has grown past `stored` meanwhile."""
        with self._connection.redis() as redis:
            both = redis.pipeline(transaction=True).hget(key("job", job_id), f"log:{attempt}")
            place, data = await both.getrange(key("tail", job_id, attempt), offset - stored, -1).execute()
        return bytes(data) if place and int(place.split()[1]) == stored else None

    async def to_archive(self, older_than: float, keep: int, most: int, skip: int = 0) -> list[str]:
        """Finished jobs, oldest first, that are past their time or beyond the newest `keep`."""
        finished, before = key("finished"), await self._connection.now() - ms(older_than)
        old = await self._call("ZCOUNT", finished, "-inf", before)
        take = min(max(old, await self._call("ZCARD", finished) - keep), skip + most)
        return list(await self._call("ZRANGE", finished, skip, take - 1)) if take > skip else []

    async def forget(self, ids: Sequence[str], archived: ArchivedJobs | None = None) -> None:
        await self._run("jobs/drop_archived", ids=ids, **(archived._asdict() if archived else {}))


def _in_scripts(submissions: Sequence[Submission]) -> Iterator[list[Submission]]:
    some: list[Submission] = []
    links = 0
    for each in submissions:
        if some and (len(some) == _AT_ONCE or links + len(each.parents) > MAX_NEEDS):
            yield some
            some, links = [], 0
        some.append(each)
        links += len(each.parents)
    if some:
        yield some


def _conflict(job: str) -> Conflict:
    return Conflict(f"this idempotency key belongs to {kind_of(job)} {job}, whose content is different")


def _refusal(reply: Mapping[str, Any], tenant: str) -> SandfleetError:
    match reply["refused"]:
        case "conflict":
            return _conflict(reply["id"])
        case "upload":
            return InvalidRequest(
                f"there is no upload {reply['sha256']}; send it to PUT /v1/uploads/{{sha256}}"
            )
        case "template":
            return InvalidRequest(f"the template {reply['ref']} has just been removed")
        case "parent":
            return Unavailable(f"job {reply['id']} has just left the ledger; ask again", retry_after=0.1)
        case "expired":
            return NotFound(f"the artifacts of job {reply['id']} have expired or been removed")
        case "no_volume":
            return NotFound(f"there is no volume {reply['name']} to read; an `exclusive` mount makes it")
        case "is_cache":
            return Conflict(f"the volume {reply['name']} is a cache, so it cannot be held `exclusive`")
        case "is_no_cache":
            return Conflict(
                f"the volume {reply['name']} is no cache, so only an `exclusive` holder may save it; "
                "`save: false` gives a copy"
            )
        case "max_stored" | "max_ledger":
            return quota_error(reply, tenant)
        case "queued" if not reply["quota"]:  # no wait would help
            return TooLarge(f"tenant {tenant} may queue no jobs, as its `max_queued` is 0; ask an operator")
        case "queued":
            return QuotaExceeded(
                f"tenant {tenant} has {reply['count']} queued jobs, which is all that its quota allows "
                "(`max_queued`); wait for some to start, or cancel some",
                retry_after=_RETRY_AFTER,
            )
        case "lanes":
            return QuotaExceeded(
                f"tenant {tenant} has {MAX_LANES} combinations of priority, template and size queued, "
                "which is the limit",
                retry_after=_RETRY_AFTER,
            )
        case "no_batch":
            return NotFound(f"no batch has the id {reply['batch']!r:.80}")
        case "stopped":
            return Conflict(f"batch {reply['batch']} takes no more jobs: {reply['reason']}")
        case "full":
            return TooLarge(f"batch {reply['batch']} has {MAX_ITEMS:,} items, which is the limit")
    raise ValueError(f"unknown refusal: {reply}")

"""A build is asked for, then started with its steps, and then watched. Until it starts, it is a draft."""

import re
import uuid
from collections import deque
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field, ValidationError

from sandfleet import JobStatus
from sandfleet.errors import Conflict, InvalidRequest, NotFound, SandfleetError, WaitTimeout
from sandfleet.models.spec.machine import MachineSpec
from sandfleet_templates.stock import STOCK

from ..context import Current, Session
from ..control.names import DEFAULT_TAG, DEFAULTS, SNAPSHOT_ID, parse_reference
from ..control.network import default_network
from ..messages import Message
from . import marks
from .bases import find_base
from .progress import BuildLogLine, failure, log_lines, state_of
from .recipe import translate
from .steps import Definition
from .tags import parse_tags
from .uploads import uploads_for

router = APIRouter()

# These would be taken for a route or for a snapshot.
_AMBIGUOUS = re.compile(f"tags|aliases|uploads|scratch|{SNAPSHOT_ID.pattern}")
_MOST_ENTRIES = 1000
_LAST_LINES = 20
_PAUSE = 1.0

Level = Literal["debug", "info", "warn", "error"]


class _Request(Message):
    name: Annotated[str, Field(max_length=256)] = ""
    alias: Annotated[str, Field(max_length=256)] = ""  # what earlier SDKs call the name
    tags: list[str] = Field([], max_length=63)
    cpu_count: int | None = None
    memory_mb: int | None = Field(None, alias="memoryMB")
    min_free_disk_mb: int = Field(0, ge=0)


class _BuildDraft(BaseModel):
    template: str
    tags: list[str]
    size: dict[str, int]
    job: str | None = None


def _name_to_build(text: str, tenant: str) -> tuple[str, list[str]]:
    """With its tag, if it has one."""
    try:
        name, tag = parse_reference(text, tenant)
    except NotFound as error:
        raise InvalidRequest(str(error)) from None
    if name in DEFAULTS or name in STOCK or "@" in name or _AMBIGUOUS.fullmatch(name):
        raise InvalidRequest(
            f"the name {name} is reserved; choose another, such as my-{name.partition('@')[0]}"
        )
    return name, [tag] * (":" in text)


async def _save(session: Session, build: str, draft: _BuildDraft) -> None:
    await session.fleet.save_draft(f"e2b-build-{build}", draft.model_dump())


async def _load(session: Session, template: str, build: str) -> _BuildDraft | None:
    if not (marks.is_build_id(build) and session.caller.has("submit")):
        return None
    with suppress(ValidationError):
        draft = _BuildDraft.model_validate(await session.fleet.draft(f"e2b-build-{build}"))
        return draft if draft.template == template else None
    return None


def _no_build(template: str, build: str) -> NotFound:
    return NotFound(f"the template {template!r:.80} has no build {build!r:.80}")


@router.post("/v2/templates", status_code=202)
@router.post("/v3/templates", status_code=202)
async def request_build(asked: _Request, session: Current) -> dict[str, Any]:
    name, own_tag = _name_to_build(asked.name or asked.alias, session.caller.tenant)
    tags, build = parse_tags([*own_tag, *asked.tags]) or [DEFAULT_TAG], str(uuid.uuid4())
    disk = asked.min_free_disk_mb if asked.min_free_disk_mb > MachineSpec().disk else None
    given = {"cpus": asked.cpu_count, "memory": asked.memory_mb, "disk": disk}
    size = {field: value for field, value in given.items() if value is not None}
    MachineSpec.parse(dict(size))  # before any files are uploaded
    await _save(session, build, _BuildDraft(template=name, tags=tags, size=size))
    names = {"names": [name], "aliases": [name]}
    return {"templateID": name, "buildID": build, "public": False, "tags": tags, **names}


@router.post("/v2/templates/{template}/builds/{build}", status_code=202)
async def start_build(template: str, build: str, definition: Definition, session: Current) -> None:
    if not (draft := await _load(session, template, build)):
        raise _no_build(template, build)
    if draft.job:
        raise Conflict(f"build {build} has started already")
    base = await find_base(session, definition)
    size = base.inherited.size | draft.size
    uploads = await uploads_for(session, (step.files_hash for step in definition.steps if step.files_hash))
    recipe, lines = translate(definition, base, marks.Marks(template, build, size), uploads)
    request = {
        "recipe": recipe,
        "cache": not definition.force,
        "network": await default_network(session),
        "cpus": size.get("cpus"),
        "memory": size.get("memory"),
        "labels": {marks.BUILD: build, marks.TEMPLATE: template, marks.LINES: lines},
        "idempotency_key": f"e2b-build-{build}",  # for two starts at once
        "tags": [tag for tag in draft.tags if tag != DEFAULT_TAG],
        "current": DEFAULT_TAG in draft.tags,
    }
    draft.job = (await session.fleet.enqueue_build(template, request)).id
    with suppress(SandfleetError):  # the job may have filled the quota. It runs, and its labels find it.
        await _save(session, build, draft)


async def _find_job(session: Session, template: str, build: str) -> JobStatus | None:
    """None for one that has not started. Only its own token has the draft, which spares a search."""
    if (draft := await _load(session, template, build)) and draft.job:
        return await session.fleet.job(draft.job).status()
    jobs = session.fleet.jobs(labels={marks.BUILD: build, marks.TEMPLATE: template}, limit=1)
    if marks.is_build_id(build) and (found := [each async for each in jobs]):
        return await session.fleet.job(found[0].id).status()
    if not draft:
        raise _no_build(template, build)
    return None


async def _read_log(
    session: Session, job: JobStatus, offset: int, limit: int
) -> tuple[list[BuildLogLine], list[BuildLogLine]]:
    """The lines that were asked for, and the last ones of a build that has failed."""
    wanted, last, count = list[BuildLogLine](), deque[BuildLogLine](maxlen=_LAST_LINES), 0
    async with aclosing(session.fleet.job(job.id).logs(notices=True)) as chunks:
        lines = log_lines(chunks, job.labels.get(marks.LINES, ""), ended=job.done)
        async with aclosing(lines):
            async for line in lines:
                if offset <= count < offset + limit:
                    wanted.append(line)
                last.append(line)
                if (count := count + 1) >= offset + limit and state_of(job) != "error":
                    break
    return wanted, list(last)


def _entries(lines: list[BuildLogLine], job: JobStatus) -> list[dict[str, Any]]:
    """The fleet keeps no time for each line."""
    return [{"timestamp": job.finished_at or datetime.now(UTC), **line._asdict()} for line in lines]


@router.get("/templates/{template}/builds/{build}/status")
async def get_build_status(
    template: str,
    build: str,
    session: Current,
    offset: Annotated[int, Query(alias="logsOffset", ge=0)] = 0,
    limit: Annotated[int, Query(ge=0, le=_MOST_ENTRIES)] = _MOST_ENTRIES,
    level: Level = "info",
) -> dict[str, Any]:
    report: dict[str, Any] = {"templateID": template, "buildID": build, "logs": [], "logEntries": []}
    if not (job := await _find_job(session, template, build)):
        return report | {"status": "waiting"}
    if offset and not job.done:  # the SDKs ask five times a second, and each answer reads the log
        with suppress(WaitTimeout):
            job = await session.fleet.job(job.id).wait_status(_PAUSE)
    lines, last = await _read_log(session, job, offset, limit if level in ("debug", "info") else 0)
    report |= {"status": state_of(job), "logs": [each.message for each in lines]}
    report["logEntries"] = _entries(lines, job)
    if state_of(job) == "error":
        step, message = failure(job, last[-1].step if last else "base")
        of_step = [each for each in last if each.step == step]
        report["reason"] = {"step": step, "message": message, "logEntries": _entries(of_step, job)}
    elif job.waiting:
        report["reason"] = {"message": job.waiting}
    return report

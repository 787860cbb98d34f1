"""A job's logs, stored or live, and its artifacts."""

from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse
from starlette.convertors import PathConvertor, register_url_convertor

from sandfleet.errors import NotFound
from sandfleet.models.spec.fields import SHA256
from sandfleet_store.records import artifact_key

from ....admission.approvals import check_download
from ...auth import Member
from ...job_logs import JobLogReader, as_bytes, as_lines
from ...middleware.calls import current
from ...services import Shared
from ...streams import BYTES, NDJSON, streamed, streaming

router = APIRouter(tags=["jobs"])


@router.get("/jobs/{job_id}/logs", **streaming(NDJSON, BYTES))
async def get_logs(
    job_id: str,
    caller: Member,
    services: Shared,
    stream: Annotated[
        Literal["stdout", "stderr"] | None, Query(description="The exact bytes of one stream of one attempt")
    ] = None,
    offset: Annotated[int, Query(ge=0, description="With `stream`: the bytes to skip")] = 0,
    cursor: Annotated[
        str | None, Query(pattern=r"^[1-9][0-9]{0,5}:[0-9]{1,15}$", description="Go on after this event")
    ] = None,
    attempt: Annotated[int | None, Query(ge=1, description="Only this attempt; default: the latest")] = None,
    follow: Annotated[bool, Query(description="Go on until the job ends")] = False,
) -> StreamingResponse:
    """Without `stream`: one JSON line for each event, with `stream`, `attempt`, `cursor` and base64 `data`.

    The last event's stream is `end`. A response without it was cut short: ask again with the last cursor.
    """
    record = await services.records.get(caller.tenant, job_id)
    latest = max(record.attempts, 1)
    start, position = map(int, cursor.split(":")) if cursor and not stream else (attempt or latest, 0)
    if start > latest:
        raise NotFound(f"job {job_id} has no attempt {start}; it has had {record.attempts}")
    if follow and not record.done:
        current.get().hold("wait")  # now, as it cannot be refused once its answer has begun
    events = JobLogReader(services, caller, job_id, start, position, bool(stream or attempt)).events(follow)
    return await (
        streamed(as_bytes(events, stream, offset)) if stream else streamed(as_lines(events), NDJSON)
    )


class _AnyPath(PathConvertor):
    regex = r"[\s\S]*"  # a file name may hold a newline


register_url_convertor("any_path", _AnyPath())

_SHA256 = "The artifact's hash, which spares the server reading the list of a job that has many"


@router.get("/jobs/{job_id}/artifacts/{path:any_path}", **streaming(BYTES))
async def get_artifact(
    job_id: str,
    path: str,
    caller: Member,
    services: Shared,
    offset: Annotated[int, Query(ge=0, description="The bytes to skip")] = 0,
    sha256: Annotated[str | None, Query(pattern=f"^{SHA256}$", description=_SHA256)] = None,
) -> StreamingResponse:
    """The bytes of one file among the job's `artifacts`."""
    record = await services.records.get(caller.tenant, job_id)
    check_download(record, await services.records.export(record), caller.name, approver=caller.has("approve"))
    if sha256 is None:
        artifacts = (await services.records.status(record)).artifacts
        sha256 = next((artifact.sha256 for artifact in artifacts if artifact.path == path), None)
    log = record.log(record.attempts) if record.command_has_ended and record.has_result else None
    key = artifact_key(log.prefix, sha256) if log and sha256 else None
    if key is None or (stored := await services.backends.store.stat(key)) is None:
        raise NotFound(
            f"job {job_id} is {record.state}, and has no artifact that is a file named {path!r:.200}"
        )
    await services.ledger.audit.note(caller.tenant, "artifact.downloaded", job_id, caller.name, sha256=sha256)
    headers = {
        "content-length": str(max(stored.size - offset, 0)),
        "content-disposition": f"attachment; filename*=UTF-8''{quote(path.rpartition('/')[2], safe='')}",
    }
    return await streamed(services.backends.store.read(key, offset=offset, sha256=sha256), headers=headers)

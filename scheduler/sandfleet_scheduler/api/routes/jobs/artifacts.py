"""A job's files."""

from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse
from starlette.convertors import PathConvertor, register_url_convertor

from sandfleet.errors import Forbidden, NotFound
from sandfleet.models.spec import SHA256
from sandfleet_store.records import artifact_key

from ...auth import Member
from ...services import Shared
from ...streams import BYTES, streamed


class _AnyPath(PathConvertor):
    regex = r"[\s\S]*"  # a file name may hold a newline


register_url_convertor("any_path", _AnyPath())
router = APIRouter(tags=["jobs"])

_SHA256 = "The artifact's hash, which spares the server reading the list of a job that has many"


@router.get(
    "/jobs/{job_id}/artifacts/{path:any_path}",
    response_class=StreamingResponse,
    responses={200: {"content": {BYTES: {}}}},
)
async def get_artifact(
    job_id: str,
    path: str,
    caller: Member,
    context: Shared,
    offset: Annotated[int, Query(ge=0, description="The bytes to skip")] = 0,
    sha256: Annotated[str | None, Query(pattern=f"^{SHA256}$", description=_SHA256)] = None,
) -> StreamingResponse:
    """The bytes of one file among the job's `artifacts`."""
    record = await context.records.get(caller.tenant, job_id)
    if (export := await context.records.export(record)) in ("held", "rejected"):
        if export == "rejected":
            raise Forbidden(f"the export of the artifacts of job {job_id} was rejected")
        if not caller.has("approve") or record.actor == caller.name:  # who decides may look
            raise Forbidden(
                f"the artifacts of job {job_id} are held: {record.export}; "
                f"someone else must run `sandfleet approve --artifacts {job_id}`"
            )
    if sha256 is None:
        artifacts = (await context.records.status(record)).artifacts
        sha256 = next((artifact.sha256 for artifact in artifacts if artifact.path == path), None)
    place = record.log(record.attempts)
    key = (
        artifact_key(place.prefix, sha256) if place and sha256 and record.done and record.has_result else None
    )
    if key is None or (stored := await context.fleet.store.stat(key)) is None:
        raise NotFound(
            f"job {job_id} is {record.state}, and has no artifact that is a file named {path!r:.200}"
        )
    await context.ledger.audit.note(caller.tenant, "artifact.downloaded", job_id, caller.name, sha256=sha256)
    headers = {
        "content-length": str(max(stored.size - offset, 0)),
        "content-disposition": f"attachment; filename*=UTF-8''{quote(path.rpartition('/')[2], safe='')}",
    }
    return await streamed(context.fleet.store.read(key, offset=offset, sha256=sha256), headers=headers)

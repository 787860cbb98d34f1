"""Links to a job's artifacts."""

from datetime import UTC, datetime, timedelta

from fastapi import APIRouter, Request

from sandfleet.errors import InvalidRequest, NotFound
from sandfleet.models.links import ArtifactLink, ArtifactLinkRequest

from ....admission.approvals import check_download
from ...auth import Submitter
from ...services import Shared
from ...visitors.signed_links import SignedLink

router = APIRouter(tags=["jobs"])


@router.post("/jobs/{job_id}/links", status_code=201)
async def link_artifact(
    job_id: str, asked: ArtifactLinkRequest, request: Request, caller: Submitter, services: Shared
) -> ArtifactLink:
    """Sign an address at which anyone who has it gets one file. While that is held, the address gives 403."""
    record, addresses = await services.records.get(caller.tenant, job_id), services.addresses
    status = await services.records.status(record)
    if status.export != "held":
        check_download(record, status.export, caller.name, approver=False)
    sha256 = next((each.sha256 for each in status.artifacts if each.path == asked.path), None)
    if not (record.done and sha256):
        raise NotFound(
            f"job {job_id} is {record.state}, and has no artifact that is a file named {asked.path!r:.200}"
        )
    expires_at = datetime.now(UTC) + timedelta(seconds=asked.expires)
    link = SignedLink(caller.tenant, job_id, sha256, expires_at.timestamp(), asked.path.rpartition("/")[2])
    # Not a name under `localhost`, which browsers resolve and many other programs do not.
    origin = (
        addresses.configured.below(link.label) if addresses.configured else addresses.server(request.scope)
    )
    if not origin.host:
        raise InvalidRequest("the request's `Host` header does not name this server")
    path = link.path(await services.backends.keys.load())
    await services.ledger.links.note_artifact_link(caller.tenant, job_id, sha256, expires_at, caller.name)
    return ArtifactLink(url=f"{origin}{path}", expires_at=expires_at)

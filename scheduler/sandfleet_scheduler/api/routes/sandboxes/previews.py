"""The preview URLs of a sandbox. None of these routes wakes it."""

from typing import Annotated

from fastapi import APIRouter, Path, Request

from sandfleet.errors import InvalidRequest, NotFound
from sandfleet.models.links import PREVIEW_ID, NewPreview, PreviewList, PreviewRequest

from ....relay.control import check_usable
from ...auth import Submitter
from ...services import Sandbox, Shared

router = APIRouter(prefix="/sandboxes/{sandbox_id}/previews", tags=["sandboxes"])

Id = Annotated[str, Path(pattern=f"^{PREVIEW_ID}$", description="The `id` of a preview, not its URL")]


@router.post("", status_code=201)
async def create_preview(
    asked: PreviewRequest, request: Request, sandbox: Sandbox, caller: Submitter, services: Shared
) -> NewPreview:
    """Make an address at which anyone who has it reaches a port, over HTTP and WebSockets."""
    check_usable(await sandbox.record())
    if not (wildcard := services.addresses.wildcard(services.addresses.server(request.scope))):
        raise InvalidRequest(
            "this fleet has no name for previews; its operator must set `preview_url` on the servers, "
            "to a wildcard such as https://*.previews.example.test"
        )
    label, preview = await services.ledger.links.create_preview(caller.tenant, sandbox.id, asked, caller.name)
    return NewPreview(url=str(wildcard.below(label)), **dict(preview))


@router.get("")
async def list_previews(sandbox: Sandbox, services: Shared) -> PreviewList:
    """Those that have not expired, oldest first, without their URLs."""
    record = await sandbox.record()
    return PreviewList(previews=[] if record.done else await services.ledger.links.previews(sandbox.id))


@router.delete("", status_code=204)
async def revoke_previews(sandbox: Sandbox, caller: Submitter, services: Shared) -> None:
    """End all of them, with their open connections."""
    await sandbox.record()
    await services.ledger.links.revoke_previews(caller.tenant, sandbox.id, caller.name)


@router.delete("/{preview_id}", status_code=204)
async def revoke_preview(preview_id: Id, sandbox: Sandbox, caller: Submitter, services: Shared) -> None:
    """End one, with its open connections. It is no error if it has ended already."""
    await sandbox.record()
    preview = await services.ledger.links.preview(preview_id)
    if preview and preview.sandbox != sandbox.id:  # or the caller would take it for revoked
        raise NotFound(f"sandbox {sandbox.id} has no preview {preview_id}; it belongs to another sandbox")
    await services.ledger.links.revoke_previews(caller.tenant, sandbox.id, caller.name, preview_id)

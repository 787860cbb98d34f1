"""Drafts. Each token has its own, so none can change what another is about to ask for."""

from typing import Annotated, Any

from fastapi import APIRouter, Path
from pydantic import Field

from sandfleet.errors import NotFound
from sandfleet.models.spec.fields import DRAFT_NAME
from sandfleet.models.spec.validation import RequestModel

from ..auth import Submitter
from ..services import Shared

router = APIRouter(tags=["uploads"], prefix="/drafts")

Name = Annotated[str, Path(pattern=DRAFT_NAME)]


class Draft(RequestModel):
    content: dict[str, Any] = Field(description="Up to 16 KiB of JSON")


@router.get("/{draft}")
async def get_draft(draft: Name, caller: Submitter, services: Shared) -> Draft:
    """What this token has last saved under the name."""
    if (content := await services.ledger.drafts.find(caller.tenant, caller.id or "", draft)) is None:
        raise NotFound(f"this token has no draft {draft}")
    return Draft(content=content)


@router.put("/{draft}", status_code=204)
async def save_draft(draft: Name, request: Draft, caller: Submitter, services: Shared) -> None:
    """Keep a small document for `keep_uploads`, for a caller that has no storage of its own."""
    keep = services.settings.keep_uploads
    await services.ledger.drafts.put(caller.tenant, caller.id or "", draft, request.content, keep)

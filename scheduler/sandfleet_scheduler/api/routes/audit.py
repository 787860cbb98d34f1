"""A tenant's audit trail."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from sandfleet.models.audit import AuditHead
from sandfleet_store.audit.trail import creation_time

from ..auth import Approver, Member
from ..services import Shared
from ..streams import NDJSON, streamed, streaming
from .tenants import ChosenTenant

router = APIRouter(tags=["audit"])


@router.get("/audit", **streaming(NDJSON))
async def export_audit(
    caller: Member,
    tenant: ChosenTenant,
    services: Shared,
    subject: Annotated[str | None, Query(max_length=128, description="An id, or a secret's name")] = None,
) -> StreamingResponse:
    """JSON Lines, oldest first. Any role may read those of one job or sandbox; all else needs `approve`."""
    if creation_time(subject) is None:
        caller.need("approve")
    return await streamed(services.backends.trail.read(tenant.name, subject), NDJSON)


@router.get("/audit/head")
async def get_audit_head(caller: Approver, tenant: ChosenTenant, services: Shared) -> AuditHead:
    """The newest event. Keep it somewhere else, and no later rewrite of the trail goes unnoticed."""
    return await services.backends.trail.seal(tenant.name)

"""A tenant's audit trail."""

import re
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from sandfleet._audit import AuditHead

from .access import Chosen
from .auth import Approver, Member
from .context import Shared
from .streams import NDJSON, streamed

router = APIRouter(tags=["audit"])

# An id starts with the time at which it was made, by a clock that may differ from Redis's.
_WORK = re.compile(r"(?:job|sbx)_([0-9a-f]{11})[0-9a-f]{14}")
_CLOCK_SKEW_MS = 3_600_000


@router.get("/audit", response_class=StreamingResponse, responses={200: {"content": {NDJSON: {}}}})
async def export_audit(
    caller: Member,
    tenant: Chosen,
    context: Shared,
    subject: Annotated[str | None, Query(max_length=128, description="An id, or a secret's name")] = None,
) -> StreamingResponse:
    """JSON Lines, oldest first. Any role may read those of one job or sandbox; all else needs `approve`."""
    if not (work := _WORK.fullmatch(subject or "")):
        caller.need("approve")
    since = int(work[1], 16) - _CLOCK_SKEW_MS if work else 0
    return await streamed(context.fleet.trail.read(tenant.name, since, subject), NDJSON)


@router.get("/audit/head")
async def get_audit_head(caller: Approver, tenant: Chosen, context: Shared) -> AuditHead:
    """The newest event. Keep it somewhere else, and no later rewrite of the trail goes unnoticed."""
    return await context.fleet.trail.seal(tenant.name)

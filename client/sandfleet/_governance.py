"""Approvals and the audit trail, for both clients and the command line."""

import json
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal

from ._errors import NotFound
from ._policy import Decision
from ._results import FINAL_STATES, JobStatus
from ._sandbox_models import SandboxStatus
from ._session import Session


async def decide(
    session: Session, id: str, verb: Literal["approve", "reject"], note: str
) -> JobStatus | SandboxStatus:
    if not re.fullmatch(r"(job|sbx)_[0-9a-f]{25}", id):
        raise NotFound(f"no job or sandbox has the id {id!r:.80}")
    is_job = id.startswith("job")
    route = f"/v1/{'jobs' if is_job else 'sandboxes'}/{id}"
    now = await session.call("GET", route)
    # Said outright, or a retry that found the job ended would release artifacts which nobody has seen.
    what = "artifacts" if now["state"] in FINAL_STATES and now.get("export") else "run"
    body = Decision.parse({"what": what, "note": note}).model_dump()
    answer = await session.call("POST", f"{route}/{verb}", body=body)
    return JobStatus.model_validate(answer) if is_job else SandboxStatus.model_validate(answer)


async def audit_lines(
    session: Session, subject: str | None, tenant: str | None
) -> AsyncGenerator[bytes, None]:
    await session.call("GET", "/v1/limits")  # rides out a restart, which the stream itself cannot
    async with aclosing(session.lines("/v1/audit", {"subject": subject, "tenant": tenant})) as lines:
        async for line in lines:
            yield line


async def audit(session: Session, subject: str | None) -> AsyncGenerator[dict[str, Any], None]:
    async with aclosing(audit_lines(session, subject, None)) as lines:
        async for line in lines:
            yield json.loads(line)

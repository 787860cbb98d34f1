"""Approvals and the audit trail, for both clients and the command line."""

import json
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal

from .errors import NotFound, RateLimited
from .models.policy import Decision
from .models.results import JobStatus
from .models.sandboxes import SandboxStatus
from .transport.session import ApiSession, Retries


def route(id: str) -> str:
    if not re.fullmatch(r"(job|sbx)_[0-9a-f]{25}", id):
        raise NotFound(f"no job or sandbox has the id {id!r:.80}")
    return f"/v1/{'jobs' if id.startswith('job') else 'sandboxes'}/{id}"


async def decide(
    session: ApiSession, id: str, verb: Literal["approve", "reject"], note: str, artifacts: bool
) -> JobStatus | SandboxStatus:
    body = Decision.parse({"what": "artifacts" if artifacts else None, "note": note}).model_dump()
    answer = await session.call("POST", f"{route(id)}/{verb}", body=body)
    return (JobStatus if id.startswith("job") else SandboxStatus).model_validate(answer)


async def audit_lines(
    session: ApiSession, subject: str | None, tenant: str | None
) -> AsyncGenerator[bytes, None]:
    await session.reach()  # rides out a restart, which the stream itself cannot
    retries = Retries(session)
    while True:
        try:
            async with aclosing(session.lines("/v1/audit", {"subject": subject, "tenant": tenant})) as lines:
                async for line in lines:
                    yield line
            return
        except RateLimited as error:  # it comes before any line
            await retries.after(error)


async def audit(session: ApiSession, subject: str | None) -> AsyncGenerator[dict[str, Any], None]:
    async with aclosing(audit_lines(session, subject, None)) as lines:
        async for line in lines:
            yield json.loads(line)

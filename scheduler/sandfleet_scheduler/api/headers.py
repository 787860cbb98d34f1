"""The headers and statuses of the routes that queue work."""

from typing import Annotated, Any

from fastapi import Depends, Header

from sandfleet.models.http.trace_context import TraceContext

_RETRY = "A random value. Repeating it within 15 minutes has the effect of one request, so a retry is safe"
_FOR_THE_JOB = "What the job's command and webhook get instead of `traceparent`, or `none`"

RequestId = Annotated[str | None, Header(max_length=128, description=_RETRY)]


async def _job_traceparent(
    traceparent: Annotated[str | None, Header(description="W3C Trace Context")] = None,
    sandfleet_job_traceparent: Annotated[str | None, Header(description=_FOR_THE_JOB)] = None,
) -> str | None:
    context = TraceContext.parse(sandfleet_job_traceparent or traceparent)
    return context.traceparent if context else None


Traceparent = Annotated[str | None, Depends(_job_traceparent)]


def creates(model: type, repeat: str) -> dict[str, Any]:
    """The options of a route that answers 201, or 200 with what an earlier request has made."""
    return {"status_code": 201, "responses": {200: {"model": model, "description": repeat}}}

"""The headers and statuses of the routes that queue work."""

import re
from typing import Annotated, Any

from fastapi import Header
from pydantic import AfterValidator

_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_RETRY = "A random value. Repeating it within 15 minutes has the effect of one request, so a retry is safe"

RequestId = Annotated[str | None, Header(max_length=128, description=_RETRY)]
# W3C Trace Context asks that a malformed header be ignored, not refused.
_well_formed = AfterValidator(lambda text: text if text and _TRACEPARENT.fullmatch(text) else None)
Traceparent = Annotated[str | None, Header(description="W3C Trace Context"), _well_formed]


def creates(model: type, repeat: str) -> dict[str, Any]:
    """The options of a route that answers 201, or 200 with what an earlier request has made."""
    return {"status_code": 201, "responses": {200: {"model": model, "description": repeat}}}

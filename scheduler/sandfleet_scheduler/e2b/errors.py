"""Errors in the forms from which E2B's SDKs make their exceptions."""

import json
import math
import re

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

from sandfleet.errors import InvalidRequest, NotFound, SandfleetError
from sandfleet.models.spec.validation import describe

from ..api.middleware.calls import BodyStalled

RPC_PATH = re.compile(r"/(process\.Process|filesystem\.Filesystem)/\w+")
_RPC_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    409: "failed_precondition",
    413: "resource_exhausted",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    503: "unavailable",
    504: "deadline_exceeded",
    507: "resource_exhausted",
}


class Unsupported(InvalidRequest):
    def __init__(self, what: str, instead: str = "") -> None:
        super().__init__(f"Sandfleet does not support {what}" + (f"; {instead}" if instead else ""))


class NotImplementedRoute(SandfleetError):
    """Not a 404, which the SDKs take to mean that a sandbox or a template is gone."""

    status = 501


class SandboxGone(SandfleetError):
    """The SDKs look for these very words."""

    status = 502

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The sandbox was not found: the sandbox was killed or reached its end of life ({cause})"
        )


class DeadlineExceeded(SandfleetError):
    status = 504


class AlreadyExists(SandfleetError):
    status = 409


class NoRoom(SandfleetError):
    """It has waited already, so the SDK must not try again by itself."""

    status = 503


def status_of(error: SandfleetError) -> int:
    return 400 if isinstance(error, InvalidRequest) else error.status


def rpc_error(error: SandfleetError) -> dict[str, str]:
    code = "already_exists" if isinstance(error, AlreadyExists) else _RPC_CODES.get(status_of(error))
    return {"code": code or "internal", "message": str(error)}


def answer(scope: Scope, error: SandfleetError) -> Response:
    status = status_of(error)
    body = rpc_error(error) if RPC_PATH.fullmatch(scope["path"]) else {"code": status, "message": str(error)}
    headers = {"should-retry": str(error.retryable).lower(), "x-content-type-options": "nosniff"}
    if error.retryable:
        headers["retry-after"] = str(math.ceil(error.retry_after or 1))
    if isinstance(error, BodyStalled):
        headers["connection"] = "close"
    return Response(json.dumps(body), status, headers, "application/json")


async def invalid(request: Request, error: RequestValidationError) -> Response:
    problems = [{**each, "loc": each["loc"][1:]} for each in error.errors()]
    return answer(request.scope, InvalidRequest(describe(problems)))


async def refused(request: Request, error: HTTPException) -> Response:
    if isinstance(error.__cause__, SandfleetError):  # FastAPI wraps what reading a body raises
        return answer(request.scope, error.__cause__)
    what = f"{request.method} {request.url.path:.200}"
    if error.status_code in (404, 405):
        return answer(request.scope, NotImplementedRoute(f"Sandfleet does not support E2B's {what}"))
    return answer(request.scope, InvalidRequest(f"{what}: {error.detail}"))


def no_sandbox(id: str, cause: str = "") -> NotFound:
    return NotFound(f"sandbox {id:.80} was not found" + (f": {cause}" if cause else ""))

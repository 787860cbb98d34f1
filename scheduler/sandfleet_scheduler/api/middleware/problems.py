"""Errors as RFC 9457 problem documents."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus

import structlog
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sandfleet.errors import InvalidRequest, NotFound, RateLimited, SandfleetError, Unauthorized, Unavailable
from sandfleet.models.spec.validation import describe

from .calls import BodyStalled, ClientGone

log = structlog.get_logger()
MEDIA_TYPE = "application/problem+json"
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    code: str = Field(description="The kind of error, for programs")
    subcode: str | None = Field(None, description="For a few causes, which of the kind it is")
    retryable: bool = Field(description="The same request is safe to repeat, and may then succeed")


def problem(error: SandfleetError, status: int | None = None) -> Response:
    status = status or error.status
    body = Problem(
        title=HTTPStatus(status).phrase,
        status=status,
        detail=str(error),
        code=error.code,
        subcode=error.subcode,
        retryable=error.retryable,
    )
    headers = {"retry-after": str(math.ceil(error.retry_after or 1))} if error.retryable else {}
    if isinstance(error, Unauthorized):
        headers["www-authenticate"] = "Bearer"
    if isinstance(error, BodyStalled):
        headers["connection"] = "close"
    # json.dumps escapes what UTF-8 cannot hold, and a detail may quote a request.
    return Response(json.dumps(body.model_dump(exclude_none=True)), status, headers, MEDIA_TYPE)


@contextmanager
def hiding_redis_address() -> Iterator[None]:
    """For answers to callers who have shown no valid token."""
    try:
        yield
    except (RateLimited, ClientGone):
        raise
    except Unavailable:
        raise Unavailable("Redis is unreachable") from None


async def invalid(request: Request, error: RequestValidationError) -> Response:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        detail = f"the body is not valid JSON: {first['ctx']['error']} at character {first['loc'][-1]}"
    elif tuple(first["loc"]) == ("body",) and first["type"] != "value_error":
        detail = "the body must be a JSON object, sent with `Content-Type: application/json`"
    else:
        detail = describe({**each, "loc": each["loc"][1:]} for each in error.errors())
    return problem(InvalidRequest(detail))


async def refused(request: Request, error: HTTPException) -> Response:
    if isinstance(error.__cause__, SandfleetError):  # FastAPI wraps what reading a body raises
        return problem(error.__cause__)
    kind = NotFound if error.status_code == 404 else InvalidRequest
    response = problem(kind(f"{request.method} {request.url.path:.200}: {error.detail}"), error.status_code)
    response.headers.update(error.headers or {})
    if error.status_code == 405:  # the router names the methods of only the first route with this path
        response.headers["allow"] = ", ".join(method for method in _METHODS if _serves(request, method))
    return response


def _serves(request: Request, method: str) -> bool:
    asked = {"type": "http", "path": request.scope["path"], "method": method, "headers": []}
    return any(route.matches(dict(asked))[0] == Match.FULL for route in request.app.routes)


class AnswerErrors:
    """Turns an exception into a problem, or breaks off a response that has begun."""

    def __init__(
        self,
        app: ASGIApp,
        answer: Callable[[Scope, SandfleetError], Response] = lambda _, error: problem(error),
    ) -> None:
        self._app, self._answer = app, answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = False

        async def watch(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except (ClientDisconnect, ClientGone):
            pass
        except Exception as error:
            if not isinstance(error, SandfleetError):
                log.exception("request failed", method=scope["method"], path=scope["path"])
                error = SandfleetError("the server failed on this request; its log has the cause")
            scope["error_code"] = error.code  # for its metrics and its span
            if begun:
                # Returning mid-body closes the connection, which tells the client that it is cut short.
                log.warning("response broken off", path=scope["path"], cause=str(error))
            else:
                await self._answer(scope, error)(scope, receive, send)

"""Lets a page of any origin call a sandbox, as E2B's daemon does.

That grants nothing: each call needs a token or a signature that the page sends, and none takes a cookie.
"""

from fastapi import Response
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Scope

from sandfleet.errors import SandfleetError

from . import errors

_METHODS = ("HEAD", "GET", "POST", "PUT", "PATCH", "DELETE")
_EXPOSED = ("accept-ranges", "content-disposition", "content-range", "retry-after", "should-retry")
_MAX_AGE = 7200


def allow_any_origin(app: ASGIApp) -> ASGIApp:
    """It answers each preflight itself."""
    return CORSMiddleware(
        app,
        allow_origins=["*"],
        allow_methods=_METHODS,
        allow_headers=["*"],
        expose_headers=_EXPOSED,
        max_age=_MAX_AGE,
    )


def answer(scope: Scope, error: SandfleetError) -> Response:
    """For an error that has passed `allow_any_origin` as an exception, or never came that far."""
    response = errors.answer(scope, error)
    response.headers["access-control-allow-origin"] = "*"
    response.headers["access-control-expose-headers"] = ", ".join(_EXPOSED)
    return response


def is_preflight(scope: Scope) -> bool:
    headers = Headers(scope=scope)
    return scope["method"] == "OPTIONS" and "origin" in headers and "access-control-request-method" in headers


def announced_headers(scope: Scope) -> set[str]:
    """The names of those that the request after this preflight will have."""
    names = Headers(scope=scope).get("access-control-request-headers", "") if is_preflight(scope) else ""
    return {name.strip().lower() for name in names.split(",")}

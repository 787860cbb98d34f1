"""Put the front's routes together, behind the same limits as the API's."""

import re
from collections.abc import Iterable
from functools import partial
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Scope

from sandfleet.errors import Forbidden, NotFound, Unauthorized

from ..api.auth import Caller
from ..api.middleware.body_limit import LimitBody
from ..api.middleware.observe import NO_TELEMETRY
from ..api.middleware.problems import AnswerErrors
from ..api.middleware.request_limit import Credential, LimitRequests
from . import cors, errors
from .access import Purpose, sandbox_in
from .context import Front
from .control import listing, metrics, network, sandboxes, snapshots
from .ids import native_id
from .inside import filesystem, health, interpreter, processes, transfers, watching
from .inside.target import user_of
from .signatures import FileSignature
from .templates import builds, catalog, tags, uploads

_TEMPLATES = builds.router, uploads.router, tags.router, catalog.router
# `/sandboxes/metrics` must come before `/sandboxes/{sandbox_id}`.
CONTROL = metrics.router, sandboxes.router, listing.router, network.router, snapshots.router, *_TEMPLATES
_FILES = filesystem.service.router, watching.service.router, transfers.router
INSIDE = health.router, interpreter.router, processes.service.router, *_FILES
_RELAYED = re.compile(rf"/files|{uploads.UPLOAD_PATH.pattern}")
# For these calls the SDKs send only the traffic token. None of them runs code.
_OF_CONTEXTS = re.compile(r"/contexts(/[^/]+(/restart)?)?")


def make_control_app(front: Front) -> ASGIApp:
    return _make_app(front, _WithApiKey, CONTROL, for_pages=False)


def make_inside_app(front: Front) -> ASGIApp:
    return _make_app(front, _WithAccessToken, INSIDE, for_pages=True)


def _make_app(
    front: Front, guard: "type[_Guard]", routers: Iterable[APIRouter], *, for_pages: bool
) -> ASGIApp:
    handlers: Any = {RequestValidationError: errors.invalid, HTTPException: errors.refused}
    app = FastAPI(
        openapi_url=None, redirect_slashes=False, exception_handlers=handlers, telemetry=NO_TELEMETRY
    )
    app.state.front = front
    for router in routers:
        app.include_router(router)
    app.add_middleware(LimitBody, settings=front.services.settings, relayed=_RELAYED)
    if for_pages:  # behind the guard, which counts preflights like other requests without a token
        app.add_middleware(cors.allow_any_origin)
    app.add_middleware(guard, front)
    app.add_middleware(AnswerErrors, cors.answer if for_pages else errors.answer)
    return app


class _Guard(LimitRequests):
    """No request reaches a route without a caller. Being on the embedded fleet's host is not enough here."""

    def __init__(self, app: ASGIApp, front: Front) -> None:
        super().__init__(app, front.services.limits, front.services.ledger.tokens, front.services.settings)
        self._front = front

    def _credential(self, scope: Scope) -> Credential | None:
        if not self._front.services.e2b.is_on:
            raise Forbidden(
                "this fleet's E2B front is off. `sandfleet e2b env` turns on the embedded fleet's, "
                "and the servers' setting `e2b` that of any other"
            )
        return self._shown(Request(scope))

    def _shown(self, request: Request) -> Credential | None:
        raise NotImplementedError


class _WithApiKey(_Guard):
    def _shown(self, request: Request) -> Credential:
        if request.method == "PUT" and uploads.UPLOAD_PATH.fullmatch(request.scope["path"]):
            signature = request.query_params.get("signature", "")
            return Credential(signature, partial(uploads.check_signature, self._front.access, request))
        key = request.headers.get("x-api-key", "").strip()
        return Credential(key, partial(self._front.access.check_key, key))


class _WithAccessToken(_Guard):
    """It leaves the id of the request's sandbox in `scope["sandbox"]`."""

    def _shown(self, request: Request) -> Credential | None:
        if cors.is_preflight(request.scope):
            return None
        token = request.headers.get("x-access-token", "")
        if not token and request.scope["path"] == "/files" and "signature" in request.query_params:
            return Credential(f"signed {request.query_params}", partial(self._check_signature, request))
        if not token and _OF_CONTEXTS.fullmatch(request.scope["path"]):
            token = request.headers.get("e2b-traffic-access-token", "")
            return Credential(token, partial(self._check, request, token, "traffic"))
        return Credential(token, partial(self._check, request, token))

    async def _check(self, request: Request, token: str, purpose: Purpose = "access") -> Caller:
        if not (sandbox := _named_sandbox(request) or sandbox_in(token)):
            raise Unauthorized("this needs a signature, or a sandbox's id and its access token")
        request.scope["sandbox"] = sandbox
        return await self._front.access.check(purpose, sandbox, token)

    async def _check_signature(self, request: Request) -> Caller:
        signature = FileSignature.parse(request.method, request.query_params, user_of(request))
        named = _named_sandbox(request)
        request.scope["sandbox"], caller = await self._front.access.check_signature(signature, named)
        return caller


def _named_sandbox(request: Request) -> str | None:
    named = request.scope.get("sandbox") or request.headers.get("e2b-sandbox-id")
    try:
        return native_id(named) if named else None
    except NotFound:
        raise errors.SandboxGone(f"no sandbox has the id {named!r:.80}") from None

"""Authenticate every request, check its tenant's limits, and wait for its first turn."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from sandfleet.errors import InvalidRequest, RateLimited, Unauthorized
from sandfleet_store.ledger.accounts.tokens import Tokens
from sandfleet_store.runtime import thread_time
from sandfleet_store.runtime.http_server import UNIX
from sandfleet_store.runtime.settings import Settings

from ..auth import Caller, identify
from .calls import ClientGone, HttpCall, current
from .problems import hiding_redis_address
from .tenant_limits import TenantLimits

_BEARER = re.compile(r"bearer +(\S+) *", re.IGNORECASE)
# A tether that is refused or kept waiting would have its job cancelled.
_URGENT = re.compile(r"/v1/jobs/[^/]+/tether")
_PROBES = ("/healthz", "/readyz")
_MOST_PARAMETERS = 256  # FastAPI's work grows with the square of their number


class Credential(NamedTuple):
    secret: str | None  # as the request shows it
    check: Callable[[], Awaitable[Caller]]


class LimitRequests:
    """Guards all of /v1, before a byte of the body is read, so that no route can forget to."""

    def __init__(self, app: ASGIApp, limits: TenantLimits, tokens: Tokens, settings: Settings) -> None:
        self._app, self._limits, self._tokens = app, limits, tokens
        # Only its owner can open the Unix socket, which takes the place of a token.
        self._trusted, self._timeout = settings.listen.startswith(UNIX), settings.client_timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if "caller" in scope:  # a front's call, on behalf of a request that has passed here
            return await self._app(scope, receive, send)
        limits, connection, path = self._limits, scope["state"].pop("connection"), scope["path"]
        load, urgent = limits.probes if path in _PROBES else limits.public, bool(_URGENT.fullmatch(path))
        has_body = any(name in (b"content-length", b"transfer-encoding") for name, _ in scope["headers"])
        call = HttpCall(load, connection, receive, send, self._timeout, urgent=urgent, has_body=has_body)
        current.set(call)
        thread_time.report.set(call.turn.in_threads.append)
        connection.begin_call()
        try:
            await call.turn.measure(self._serve(call, scope))
        except RateLimited:
            call.end()
            connection.release()
            await asyncio.sleep(call.load.refusal_delay())
            raise
        finally:
            call.end()
            connection.end_call()
        return None

    def _credential(self, scope: Scope) -> Credential | None:
        """None for a request that needs none."""
        if not scope["path"].startswith("/v1"):
            return None
        bearer = _BEARER.fullmatch(Request(scope).headers.get("authorization", ""))
        token = bearer[1] if bearer else None
        return Credential(token, partial(identify, self._tokens, token, trusted=self._trusted))

    async def _serve(self, call: HttpCall, scope: Scope) -> None:
        if credential := self._credential(scope):
            with hiding_redis_address():
                scope["caller"] = await self._admit(call, credential, only_reads=scope["method"] == "GET")
        await call.turn.take()
        if scope["query_string"].count(b"&") >= _MOST_PARAMETERS:
            raise InvalidRequest(f"a request may have {_MOST_PARAMETERS} parameters")
        await self._app(scope, call.receive, call.send)

    async def _admit(self, call: HttpCall, credential: Credential, *, only_reads: bool) -> Caller:
        """A token that was seen before is limited first and checked then, so a flood never reaches Redis."""
        limits, token = self._limits, credential.secret
        expected = limits.expected(token)
        await limits.refresh(expected)
        call.admit(expected)
        await call.turn.take()
        if call.gone and only_reads:
            raise ClientGone("the client has hung up")
        try:
            caller = await credential.check()
        except Unauthorized:
            limits.forget(token)
            raise
        if caller.tenant != expected.tenant:
            load = limits.remember(token, caller.tenant)
            await limits.refresh(load)
            call.admit(load)
        return caller

"""Tell visitors from the API's callers, before any of the API sees a request, and answer their errors."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import structlog
from fastapi import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from sandfleet.errors import Forbidden, InvalidRequest, NotFound, RateLimited, SandfleetError, TooLarge
from sandfleet.models.links import PREVIEW_LABEL
from sandfleet_store.ledger.events import Notifications
from sandfleet_store.runtime import thread_time
from sandfleet_store.runtime.aio import background
from sandfleet_store.runtime.http_server import serving

from ..middleware.calls import ClientGone, current
from ..services import Services
from .addresses import E2B_LABEL, WebOrigin
from .artifacts import serve_artifact
from .loopback import LoopbackPort
from .previews import FindPort, Previews
from .signed_links import PREFIX
from .visit import BadGateway, Visit, VisitorLimits

log = structlog.get_logger()


class VisitorFront:
    """As an application it serves visitors and nothing else."""

    def __init__(self, services: Services, notifications: Notifications, find_port: FindPort) -> None:
        """`find_port` is for the names that E2B's SDKs make of a port and a sandbox."""
        self._find_port = find_port
        self._services, self._settings, self._addresses = services, services.settings, services.addresses
        self._limits = VisitorLimits(services.ledger.tenants, services.limits, self._settings.visitor_rate)
        self._previews = Previews(services, notifications)

    def before(self, api: ASGIApp) -> ASGIApp:
        """For an address that serves both."""

        async def either(scope: Scope, receive: Receive, send: Send) -> None:
            visits = (
                scope["path"].startswith(PREFIX) or self._addresses.label(WebOrigin.of(scope)) is not None
            )
            await (self if visits else api)(scope, receive, send)

        return either

    @asynccontextmanager
    async def listening(self, protocol: Any, app: ASGIApp) -> AsyncIterator[None]:
        """At the address that the API does not share, if any. `app` passes its visitors on to this."""
        async with AsyncExitStack() as stack:
            if loopback := self._addresses.loopback:
                with suppress(SandfleetError):  # the next link tries again
                    if self._services.e2b.is_on or await self._services.ledger.links.any_valid():
                        loopback.open()
                await stack.enter_async_context(background(self._serve_loopback(loopback, protocol, app)))
            elif address := self._settings.preview_listen:
                await stack.enter_async_context(serving(app, address, self._settings, protocol=protocol))
            yield

    async def _serve_loopback(self, loopback: LoopbackPort, protocol: Any, app: ASGIApp) -> None:
        plain = self._settings.model_copy(update={"tls_cert": None, "tls_key": None})
        async with AsyncExitStack() as stack:
            for listener in await loopback.listeners():
                await stack.enter_async_context(serving(app, "loopback", plain, listener, protocol))
            await asyncio.Future()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_link = scope["path"].startswith(PREFIX)
        label = self._addresses.label(WebOrigin.of(scope)) or ""
        is_preview = PREVIEW_LABEL.fullmatch(label) or E2B_LABEL.fullmatch(label) or not is_link
        with self._services.http_metrics.measure("preview" if is_preview else "link", scope) as request:
            await self._answer(Visit(scope, receive, send, self._limits, self._settings, request.answered))

    async def _answer(self, visit: Visit) -> None:
        call, connection = visit.call, visit.connection
        current.set(call)
        thread_time.report.set(call.turn.in_threads.append)
        connection.begin_call()
        try:
            await call.turn.measure(self._serve(visit))
        except ClientGone:
            pass
        except Exception as error:
            await _refuse(visit, error)
        finally:
            call.end()
            try:
                if connection.switched.is_set() or not visit.answered:
                    await self._close(visit)
            finally:
                connection.end_call()

    async def _serve(self, visit: Visit) -> None:
        label = self._addresses.label(visit.origin)
        if label and PREVIEW_LABEL.fullmatch(label):
            await self._previews.serve(visit, label, self._previews.find)
        elif label and E2B_LABEL.fullmatch(label):
            await self._previews.serve(visit, label, self._find_port)
        elif visit.scope["path"].startswith(PREFIX):
            await serve_artifact(self._services, visit)
        else:
            await visit.admit("")
            raise visit.reject()

    async def _close(self, visit: Visit) -> None:
        """An answer that is cut short ends without its last chunk, so that it cannot pass for a whole one."""
        connection = visit.connection
        connection.release()
        if visit.answered:
            with suppress(TimeoutError):
                await asyncio.wait_for(connection.closed.wait(), self._settings.client_timeout)
        if not connection.gone:
            connection.drop()
        await connection.closed.wait()  # or uvicorn would log an unfinished response


async def _refuse(visit: Visit, error: Exception) -> None:
    if not isinstance(error, SandfleetError):
        log.error("a visit failed", exc_info=error)  # without its address, which is a secret
    if visit.begun:
        return
    visit.call.end()
    if isinstance(error, RateLimited):
        visit.connection.release()
        await asyncio.sleep(visit.call.load.refusal_delay())
    await _error_page(error, closes=visit.has_body)(visit.scope, visit.call.receive, visit.send)


def _error_page(error: Exception, *, closes: bool) -> Response:
    """The texts of other errors name tenants, workers and addresses, which are not for strangers."""
    headers = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
    if closes:  # or the rest of the body would be read, and count against nobody
        headers["connection"] = "close"
    if isinstance(error, BadGateway | NotFound | Forbidden | TooLarge | InvalidRequest):
        status, text = 400 if isinstance(error, InvalidRequest) else error.status, str(error)
    elif isinstance(error, SandfleetError) and error.retryable:
        status, text = error.status, "This is busy or starting. Try again in a moment."
        headers |= {"retry-after": "2", "refresh": "5"}
    else:
        status, text = 500, "The server failed on this request."
    return Response(
        text + "\n", status, headers, error.media_type if isinstance(error, BadGateway) else "text/plain"
    )

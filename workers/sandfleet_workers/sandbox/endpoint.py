"""Where servers reach this worker's sandboxes. The listener lets nobody else get here."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager, aclosing, nullcontext
from typing import Any

import structlog
from pydantic import BaseModel
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from sandfleet.errors import InvalidRequest, NotFound, Pending, SandfleetError
from sandfleet.models.http.trace_context import TraceContext
from sandfleet_store.runtime import tracing
from sandfleet_store.runtime.aio import stop
from sandfleet_store.runtime.peer_auth import TOKEN_HEADER

from ..guest import GuestError
from .code.actions import CODE_ACTIONS
from .freezer import SandboxFreezer
from .session.actions import ACTIONS, STREAMS_ITS_BODY, ActionRequest, Answer, EventStream

log = structlog.get_logger()
_JSON = "application/json"
_STALLED = 120.0
_ACTIONS = {**ACTIONS, **CODE_ACTIONS}
Find = Callable[[str, str], SandboxFreezer | None]


class _NotHere(SandfleetError):
    code = "not_here"
    status = 421


def sandbox_app(find: Find) -> Router:
    """`find` takes a sandbox's id and its attempt's token."""
    return Router([Route("/sandboxes/{sandbox}/{action:path}", _Endpoint(find), methods=["POST"])])


class _Reply:
    def __init__(self, send: Send) -> None:
        self.complete = False
        self._send = send
        self._begun = self._may_end_early = False

    async def begin(self, status: int, media_type: str, *, length: int | None = None) -> None:
        headers = {"content-type": media_type}
        if length is not None:
            headers["content-length"] = str(length)
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})
        self._begun = True

    async def write(self, data: bytes, *, last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})
        self.complete = last

    async def document(self, status: int, text: str) -> None:
        body = text.encode()
        await self.begin(status, _JSON, length=len(body))
        await self.write(body, last=True)

    async def answer(self, answer: Answer) -> None:
        if answer is None or isinstance(answer, BaseModel):
            return await self.document(200, answer.model_dump_json() if answer else "{}")
        self._may_end_early = isinstance(answer, EventStream)
        async with aclosing(answer.lines if isinstance(answer, EventStream) else answer) as chunks:
            first = await anext(chunks, b"")  # so that an early failure is still a document
            await self.begin(200, "application/octet-stream")
            await self.write(first)
            async for chunk in chunks:
                await self.write(chunk)
        return await self.write(b"", last=True)

    async def fail(self, error: SandfleetError) -> None:
        """A file's response is left unfinished, which closes the connection and so shows that it is cut."""
        if not self._begun:
            problem = {"code": error.code, "subcode": error.subcode, "detail": str(error)}
            await self.document(error.status, json.dumps(problem))
        elif self._may_end_early and not self.complete:
            await self.write(b"", last=True)


class _Endpoint:
    def __init__(self, find: Find) -> None:
        self._find = find

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, reply = Request(scope, receive), _Reply(send)
        with _span_of(request):
            await self._answer(request, reply)

    async def _answer(self, request: Request, reply: _Reply) -> None:
        try:
            await self._serve(request, reply)
        except ClientDisconnect:
            pass
        except SandfleetError as error:
            failed = error.status >= 500 and not isinstance(error, Pending)
            tracing.annotate({"sandfleet.outcome": error.code}, error=error.code if failed else None)
            await reply.fail(error)
        except Exception as error:
            log.exception("request failed", path=request.scope["path"])
            tracing.annotate({}, error=type(error).__name__)
            await reply.fail(
                SandfleetError("the sandbox's worker failed on this request; its log has the cause")
            )

    async def _serve(self, request: Request, reply: _Reply) -> None:
        sandbox, action = request.path_params["sandbox"], request.path_params["action"]
        body = None if action == STREAMS_ITS_BODY else await request.body()
        hosted = self._find(sandbox, request.headers.get(TOKEN_HEADER, ""))
        if hosted:
            hosted.note_call(action)
        if hosted is None or not hosted.session.is_open:
            raise _NotHere(f"sandbox {sandbox} does not run here")
        kind, _, name = action.partition("/")
        if kind == "control":
            await reply.document(200, json.dumps(await hosted.control(name, json.loads(body or b"{}"))))
        elif action in _ACTIONS:
            query = dict(request.query_params)
            asked = ActionRequest(hosted.session, query.pop("id", ""), query, body or b"", _chunks(request))
            await _run_action(asked, action, reply, None if body is None else request.receive)
        else:
            raise NotFound(f"this worker does not know the action {action!r:.70}; upgrade it")


def _span_of(request: Request) -> AbstractContextManager[None]:
    """A request that its server does not trace, such as a visitor's, begins no trace here."""
    if not (tracing.is_on() and (parent := TraceContext.from_headers(request.headers))):
        return nullcontext()
    sandbox, action = request.path_params["sandbox"], request.path_params["action"]
    name = f"sandbox {action.removeprefix('control/')}"  # a server's word, and never a caller's
    return tracing.span_under(parent, name, {"sandfleet.id": sandbox}, serves=True)


async def _chunks(request: Request) -> AsyncGenerator[bytes, None]:
    chunks = request.stream()
    while True:
        try:
            async with asyncio.timeout(_STALLED):
                chunk = await anext(chunks, b"")
        except TimeoutError:
            raise InvalidRequest(f"the upload stalled for {_STALLED:g} s") from None
        if not chunk:
            return
        yield chunk


async def _run_action(asked: ActionRequest, action: str, reply: _Reply, disconnect: Receive | None) -> None:
    """Serve a request until it is answered, the session is shut, or the server disconnects."""
    session = asked.session

    async def serve() -> None:
        await session.gate.wait_open()
        await reply.answer(await _ACTIONS[action](asked))

    work = asyncio.create_task(serve())
    tasks: list[asyncio.Future[Any]] = [work, asyncio.ensure_future(disconnect())] if disconnect else [work]
    try:
        with session.serving(work):
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            await stop(task)
    if work.cancelled() or (work.exception() and session.guest.channel.failure):
        raise _NotHere("the sandbox no longer runs here")
    try:
        work.result()
    except GuestError as error:
        raise InvalidRequest(session.masks.text(str(error))).with_subcode(error.subcode) from None

"""E2B's code interpreter: cells and their contexts."""

import asyncio
import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import Any

from fastapi import APIRouter, Response
from pydantic import Field

from sandfleet import Cell, CellResult, CodeContext, LogChunk
from sandfleet.errors import InvalidRequest, NotFound, QuotaExceeded, SandfleetError
from sandfleet.models.guest.code import PROGRAMS, Language
from sandfleet_store.runtime.aio import stop

from ...api.middleware.calls import current
from ..errors import SandboxGone, Unsupported
from ..messages import Message
from ..streaming import Streamed
from .executions import Execution, Output, failure
from .target import Inside, Target

router = APIRouter()

_USER = "root"  # as on E2B
_LANGUAGES: dict[str, Language] = {
    "js": "javascript",
    "ts": "typescript",
    **{each: each for each in PROGRAMS},
}
_DEFAULT_CONTEXTS: dict[str, Language] = {f"default-{each}": each for each in PROGRAMS}
_ALWAYS_LISTED = ("default-python", "default-javascript")
_KEEP_ALIVE = b'{"type": "keepalive"}\n'  # the SDKs skip a type that they do not know
# Until the answer's head is sent, a refusal can be an exception. The JavaScript SDK waits 60 s for it.
_BEGIN_AFTER = 10.0


class _Execute(Message):
    code: str
    context_id: str = ""
    language: str = ""
    env_vars: dict[str, str] = Field({})


class _NewContext(Message):
    language: str = ""
    cwd: str = ""


@router.post("/execute")
async def execute(asked: _Execute, target: Inside) -> Response:
    """The SDKs keep their timeout by hanging up, which interrupts the cell."""
    if asked.context_id and asked.language:
        raise InvalidRequest("give either `context_id` or `language`, since a context has its language")
    async with target.unless_gone():
        context = await _find(target, asked.context_id or f"default-{_language(asked.language)}")
    return Streamed(_run(target, context, asked), "application/x-ndjson", keep_alive=_KEEP_ALIVE)


@router.post("/contexts")
async def create_context(target: Inside, asked: _NewContext | None = None) -> dict[str, str]:
    asked = asked or _NewContext()
    language = _language(asked.language)
    async with target.unless_gone():
        cwd = await target.path(asked.cwd) if asked.cwd else None
        return _report(await target.box.create_context(language=language, cwd=cwd, user=_USER))


@router.get("/contexts")
async def list_contexts(target: Inside) -> list[dict[str, str]]:
    defaults = []
    async with target.unless_gone():
        for id in _ALWAYS_LISTED:
            with suppress(QuotaExceeded):  # the list is how a program finds one to remove
                defaults.append(await _find(target, id))
        others = [each for each in await target.box.contexts() if each.id not in _ALWAYS_LISTED]
    return [_report(each) for each in (*defaults, *others)]


@router.post("/contexts/{context_id}/restart")
async def restart_context(context_id: str, target: Inside) -> None:
    async with target.unless_gone():
        await target.box.restart_context(await _find(target, context_id))


@router.delete("/contexts/{context_id}")
async def remove_context(context_id: str, target: Inside) -> None:
    async with target.unless_gone():
        await target.box.remove_context(await _find(target, context_id))


def _language(given: str) -> Language:
    if language := _LANGUAGES.get(given.strip().lower() or "python"):
        return language
    raise Unsupported(f"the language {given!r:.80}", f"it has {', '.join(PROGRAMS)}")


async def _find(target: Target, id: str) -> CodeContext:
    """A language's default context is made on first use."""
    if language := _DEFAULT_CONTEXTS.get(id):
        return await target.box.create_context(id, language=language, user=_USER)
    for context in await target.box.contexts():
        if context.id == id:
            return context
    raise NotFound(f"context {id:.80} was not found")


def _report(context: CodeContext) -> dict[str, str]:
    return {"id": context.id, "language": context.language, "cwd": context.cwd}


async def _run(target: Target, context: CodeContext, asked: _Execute) -> AsyncGenerator[bytes, None]:
    events = target.box.stream_code(asked.code, context=context, env=asked.env_vars)
    chunks, has_begun = _translate(events, Execution(is_new_kernel=context.state == "stopped")), False
    try:
        async with target.unless_gone(), aclosing(events), aclosing(chunks):
            async for chunk in chunks:
                has_begun = True
                yield chunk
    except SandboxGone:
        yield _KEEP_ALIVE  # the SDKs know a killed sandbox by an answer that breaks off
        raise
    except SandfleetError as error:
        if not has_begun:
            raise
        yield _lines([failure(type(error).__name__, str(error))])


async def _translate(
    events: AsyncGenerator[LogChunk | CellResult | Cell, None], execution: Execution
) -> AsyncGenerator[bytes, None]:
    event = None
    while not isinstance(event, Cell):
        coming = asyncio.ensure_future(current.get().turn.measure(anext(events)))
        try:
            if await _outlasts(coming, execution.patience) and (held := execution.flush()):
                yield _lines(held)
            if await _outlasts(coming, _BEGIN_AFTER):
                yield _KEEP_ALIVE
            event = await coming
        finally:
            await stop(coming)
        if outputs := execution.take(event):
            yield _lines(outputs)


async def _outlasts(step: "asyncio.Future[Any]", seconds: float) -> bool:
    return not step.done() and bool((await asyncio.wait([step], timeout=seconds))[1])


def _lines(outputs: Sequence[Output]) -> bytes:
    """In ASCII, as the JavaScript SDK decodes each chunk by itself."""
    return "".join(f"{json.dumps(each)}\n" for each in outputs).encode()

"""Running cells of code in a sandbox, and what they give back."""

import asyncio
import base64
import os
from abc import abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, SupportsIndex, TypeVar, overload

from ..errors import InvalidRequest, SandfleetError, Undelivered
from ..keywords import Pathlike
from ..models.guest.code import CellError, CellSpec, CellStatus, CodeContext, ContextSpec, Language, is_binary
from ..models.guest.processes import LONGEST_HOLD, new_id
from ..models.results import LogChunk
from ..transport.connections import iter_sync, run_sync
from ..transport.session import ApiSession
from ..transport.streams import OutputReader, chunk_of
from .processes import BoundedOutput, OnOutput

T = TypeVar("T")


class CellResult(dict[str, str | bytes]):
    """One thing that a cell showed, in each of its media types. Images and PDF are bytes, and others text."""

    is_value = False
    """It is the value of the cell's last expression."""


class CellResults(tuple[CellResult, ...]):
    """In the order that they were shown. A media type as the index gives the last content of that type."""

    @overload
    def __getitem__(self, key: Literal["image/png", "image/jpeg", "application/pdf"], /) -> bytes: ...
    @overload
    def __getitem__(self, key: str, /) -> str | bytes: ...
    @overload
    def __getitem__(self, key: SupportsIndex, /) -> CellResult: ...
    @overload
    def __getitem__(self, key: slice, /) -> tuple[CellResult, ...]: ...
    def __getitem__(self, key: Any, /) -> Any:
        if isinstance(key, str):
            return {media_type: content for each in self for media_type, content in each.items()}[key]
        return super().__getitem__(key)

    def __contains__(self, key: object, /) -> bool:
        return any(key in each for each in self) if isinstance(key, str) else super().__contains__(key)


OnResult = Callable[[CellResult], object]


@dataclass(frozen=True)
class Cell:
    """How a cell ended. With `state_lost`, its kernel ended during it or before it: see `reason`."""

    stdout: bytes
    stderr: bytes
    results: CellResults
    error: CellError | None
    context: str
    execution_count: int | None
    timed_out: bool = False
    truncated: bool = False
    state_lost: bool = False
    reason: str | None = None
    denied: tuple[str, ...] = ()

    @property
    def text(self) -> str | None:
        """The value of its last expression as a console shows it, or None if it had no value."""
        text = next((each.get("text/plain") for each in reversed(self.results) if each.is_value), None)
        return text if isinstance(text, str) else None


CellEvent = LogChunk | CellResult | Cell


class _CellOutput(BoundedOutput):
    """Its results count against the same limit."""

    def __init__(self) -> None:
        super().__init__()
        self._results: list[CellResult] = []

    def add(self, event: LogChunk | CellResult) -> None:
        if isinstance(event, LogChunk):
            super().add(event)
        elif self.spend(sum(len(name) + len(content) for name, content in event.items())):
            self._results.append(event)

    def complete(self, end: Cell) -> Cell:
        stdout, stderr = map(bytes, self.streams.values())
        results, truncated = CellResults(self._results), self.truncated or end.truncated
        return replace(end, stdout=stdout, stderr=stderr, results=results, truncated=truncated)


def _result_of(sent: Mapping[str, Any]) -> CellResult:
    result = CellResult()
    result.is_value = sent["is_value"]
    for media_type, content in sent["data"].items():
        with suppress(ValueError):  # the cell chose it
            result[media_type] = base64.b64decode(content) if is_binary(media_type) else content
    return result


def _ending(end: CellStatus, *, truncated: bool) -> Cell:
    if end.refused:
        raise InvalidRequest(end.reason or "the sandbox cannot run this cell")
    facts = end.model_dump(include={"context", "execution_count", "timed_out", "state_lost", "reason"})
    truncated |= end.truncated
    return Cell(b"", b"", CellResults(), end.error, truncated=truncated, denied=tuple(end.denied), **facts)


def _context_id(context: str | CodeContext) -> str:
    return context.id if isinstance(context, CodeContext) else ContextSpec.parse({"id": context}).id


class AsyncCodeCalls:
    """The calls of `AsyncSandbox` that run code."""

    _session: ApiSession
    _route: str

    @abstractmethod
    async def _waking(self, call: Awaitable[T]) -> T: ...

    async def run_code(
        self,
        code: str,
        *,
        language: Language | None = None,
        context: str | CodeContext | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | str | None = None,
        on_output: OnOutput | None = None,
        on_result: OnResult | None = None,
    ) -> Cell:
        """Run a cell that shares state with earlier ones. An error is a result. A cancel interrupts it."""
        collector = _CellOutput()
        events = self.stream_code(code, language=language, context=context, env=env, timeout=timeout)
        async with aclosing(events):
            while not isinstance(event := await anext(events), Cell):
                collector.add(event)
                if isinstance(event, LogChunk) and on_output:
                    on_output(event)
                elif isinstance(event, CellResult) and on_result:
                    on_result(event)
        return collector.complete(event)

    async def stream_code(
        self,
        code: str,
        *,
        language: Language | None = None,
        context: str | CodeContext | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | str | None = None,
    ) -> AsyncGenerator[CellEvent, None]:
        """Yield a cell's output and results, and last a `Cell` without them. Closing it early interrupts."""
        if isinstance(context, CodeContext):
            language, context = language or context.language, context.id
        given = {"code": code, "language": language, "context": context, "env": env, "timeout": timeout}
        spec = CellSpec.parse_given(given)
        route, truncated = f"{self._route}/cells/{spec.id}", False
        reader = OutputReader(self._session, f"{route}/output")
        reader.begin_with(f"{self._route}/cells", spec.model_dump(mode="json", exclude_defaults=True))
        try:
            async with aclosing(reader.events(follow=True, reader=new_id(), hold=LONGEST_HOLD)) as events:
                while event := await self._waking(anext(events, None)):
                    if chunk := chunk_of(event):
                        truncated |= chunk.stream == "notice"
                        yield chunk
                    elif event["stream"] == "result":
                        result = _result_of(event["result"])
                        truncated |= len(result) < len(event["result"]["data"])
                        yield result
        except (Exception, KeyboardInterrupt, GeneratorExit, asyncio.CancelledError) as error:
            if isinstance(error, Undelivered) or not isinstance(error, SandfleetError):
                with suppress(SandfleetError):  # nobody else has its id
                    await self._session.call("POST", f"{route}/interrupt", deadline=0)
            raise
        assert reader.end
        yield _ending(CellStatus.model_validate(reader.end["cell"]), truncated=truncated)

    async def create_context(
        self,
        name: str | None = None,
        *,
        language: Language = "python",
        cwd: Pathlike | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
    ) -> CodeContext:
        """Make a context for `run_code` with its own folder, variables and user. `name` becomes its id."""
        folder = os.fspath(cwd) if isinstance(cwd, os.PathLike) else cwd
        spec = ContextSpec.parse_given(
            {"id": name, "language": language, "cwd": folder, "env": env, "user": user}
        )
        body = spec.model_dump(mode="json", exclude_defaults=True)
        return await self._waking(
            self._session.fetch(CodeContext, "POST", f"{self._route}/contexts", body=body)
        )

    async def contexts(self) -> list[CodeContext]:
        """The contexts of `run_code`, oldest first."""
        return await self._waking(self._session.listing(f"{self._route}/contexts", "contexts", CodeContext))

    async def restart_context(self, context: str | CodeContext) -> CodeContext:
        """Discard a context's state, and kill all that its cells started."""
        route = f"{self._route}/contexts/{_context_id(context)}/restart"
        return await self._waking(self._session.fetch(CodeContext, "POST", route))

    async def remove_context(self, context: str | CodeContext) -> None:
        """Like `restart_context`, after which the context is gone."""
        await self._waking(self._session.call("DELETE", f"{self._route}/contexts/{_context_id(context)}"))


class CodeCalls:
    """The calls of `Sandbox` that run code."""

    _async: AsyncCodeCalls

    def run_code(
        self,
        code: str,
        *,
        language: Language | None = None,
        context: str | CodeContext | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | str | None = None,
        on_output: OnOutput | None = None,
        on_result: OnResult | None = None,
    ) -> Cell:
        """Run a cell of Python (the default) or another `language` that shares state with earlier ones.

        Each language has a context of its own, and a name as `context` makes another. What the code raises is
        the result's `error`. A timeout or Ctrl-C interrupts the cell, and keeps the state. `env` is for this
        cell only. `on_output` and `on_result` are given what it prints and shows, as that comes.
        """
        options: dict[str, Any] = {"language": language, "context": context, "env": env, "timeout": timeout}
        return run_sync(self._async.run_code(code, on_output=on_output, on_result=on_result, **options))

    def stream_code(
        self,
        code: str,
        *,
        language: Language | None = None,
        context: str | CodeContext | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | str | None = None,
    ) -> Generator[CellEvent, None, None]:
        """Like `run_code`, but yield each `LogChunk` and `CellResult`, and last a `Cell` without them.

        Nothing is collected, and the cell waits for a slow reader. Closing the generator early interrupts it.
        """
        options: dict[str, Any] = {"language": language, "context": context, "env": env, "timeout": timeout}
        return iter_sync(self._async.stream_code(code, **options))

    def create_context(
        self,
        name: str | None = None,
        *,
        language: Language = "python",
        cwd: Pathlike | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
    ) -> CodeContext:
        """Make a context for `run_code` with its own folder, variables and user. `name` becomes its id."""
        return run_sync(self._async.create_context(name, language=language, cwd=cwd, env=env, user=user))

    def contexts(self) -> list[CodeContext]:
        """The contexts of `run_code`, oldest first."""
        return run_sync(self._async.contexts())

    def restart_context(self, context: str | CodeContext) -> CodeContext:
        """Discard a context's state, and kill all that its cells started."""
        return run_sync(self._async.restart_context(context))

    def remove_context(self, context: str | CodeContext) -> None:
        """Like `restart_context`, after which the context is gone."""
        run_sync(self._async.remove_context(context))

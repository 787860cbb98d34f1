"""Running cells of code in a sandbox, and what they give back."""

import asyncio
import base64
import os
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, Literal, SupportsIndex, TypeVar, overload

from .errors import InvalidRequest, SandfleetError, Undelivered
from .keywords import Pathlike
from .models.code import (
    CellError,
    CellSpec,
    CellStatus,
    CodeContext,
    ContextSpec,
    Language,
    is_binary,
)
from .models.processes import LONGEST_HOLD, new_id
from .models.results import LogChunk
from .processes import MOST_OUTPUT, OnOutput
from .transport.connections import run_sync
from .transport.session import ApiSession
from .transport.streams import OutputReader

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

    @property
    def text(self) -> str | None:
        """The value of its last expression as a console shows it, or None if it had no value."""
        text = next((each.get("text/plain") for each in reversed(self.results) if each.is_value), None)
        return text if isinstance(text, str) else None


class _CellReader(OutputReader):
    """Collects the first `MOST_OUTPUT` bytes of a cell's output and results."""

    def __init__(self, session: ApiSession, route: str, on_result: OnResult | None) -> None:
        super().__init__(session, route)
        self._on_result, self._room, self._truncated = on_result, MOST_OUTPUT, False
        self._streams = {"stdout": bytearray(), "stderr": bytearray()}
        self._results: list[CellResult] = []

    def _take(self, event: Mapping[str, Any]) -> LogChunk | None:
        chunk = super()._take(event)
        if event["stream"] == "result":
            self._add_result(event["result"])
        elif chunk and chunk.stream == "notice":
            self._truncated = True
        elif chunk:
            self._streams[chunk.stream] += chunk.data[: self._room]
            self._spend(len(chunk.data))
        return chunk

    def _spend(self, size: int) -> bool:
        fits, self._room = size <= self._room, max(self._room - size, 0)
        self._truncated |= not fits
        return fits

    def _add_result(self, sent: Mapping[str, Any]) -> None:
        result = CellResult()
        result.is_value = sent["is_value"]
        for media_type, content in sent["data"].items():
            try:
                result[media_type] = base64.b64decode(content) if is_binary(media_type) else content
            except ValueError:  # the cell chose it
                self._truncated = True
        if self._spend(sum(len(name) + len(content) for name, content in result.items())):
            self._results.append(result)
        if self._on_result:
            self._on_result(result)

    def cell(self) -> Cell:
        assert self.end
        end = CellStatus.model_validate(self.end["cell"])
        if end.refused:
            raise InvalidRequest(end.reason or "the sandbox cannot run this cell")
        stdout, stderr = (bytes(data) for data in self._streams.values())
        return Cell(
            stdout,
            stderr,
            CellResults(self._results),
            end.error,
            truncated=self._truncated or end.truncated,
            **end.model_dump(include={"context", "execution_count", "timed_out", "state_lost", "reason"}),
        )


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
        if isinstance(context, CodeContext):
            language, context = language or context.language, context.id
        given = {"code": code, "language": language, "context": context, "env": env, "timeout": timeout}
        spec = CellSpec.parse_given(given)
        route = f"{self._route}/cells/{spec.id}"
        reader = _CellReader(self._session, f"{route}/output", on_result)
        reader.begin_with(f"{self._route}/cells", spec.model_dump(mode="json", exclude_defaults=True))
        try:
            await self._waking(_follow(reader, on_output))
        except (Exception, KeyboardInterrupt, asyncio.CancelledError) as error:
            if isinstance(error, Undelivered) or not isinstance(error, SandfleetError):
                with suppress(SandfleetError):  # nobody else has its id
                    await self._session.call("POST", f"{route}/interrupt", deadline=0)
            raise
        return reader.cell()

    async def create_context(
        self,
        name: str | None = None,
        *,
        language: Language = "python",
        cwd: Pathlike | None = None,
        env: Mapping[str, str] | None = None,
    ) -> CodeContext:
        """Make a context for `run_code` with its own folder and variables. `name` becomes its id."""
        folder = os.fspath(cwd) if isinstance(cwd, os.PathLike) else cwd
        spec = ContextSpec.parse_given({"id": name, "language": language, "cwd": folder, "env": env})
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


async def _follow(reader: OutputReader, on_output: OnOutput | None) -> None:
    async with aclosing(reader.read(follow=True, reader=new_id(), hold=LONGEST_HOLD)) as chunks:
        async for chunk in chunks:
            if on_output:
                on_output(chunk)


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
        """Run a cell of Python (the default) or JavaScript that shares state with earlier ones.

        Each language has a context of its own, and a name as `context` makes another. What the code raises is
        the result's `error`. A timeout or Ctrl-C interrupts the cell, and keeps the state. `env` is for this
        cell only. `on_output` and `on_result` are given what it prints and shows, as that comes.
        """
        options: dict[str, Any] = {"language": language, "context": context, "env": env, "timeout": timeout}
        return run_sync(self._async.run_code(code, on_output=on_output, on_result=on_result, **options))

    def create_context(
        self,
        name: str | None = None,
        *,
        language: Language = "python",
        cwd: Pathlike | None = None,
        env: Mapping[str, str] | None = None,
    ) -> CodeContext:
        """Make a context for `run_code` with its own folder and variables. `name` becomes its id."""
        return run_sync(self._async.create_context(name, language=language, cwd=cwd, env=env))

    def contexts(self) -> list[CodeContext]:
        """The contexts of `run_code`, oldest first."""
        return run_sync(self._async.contexts())

    def restart_context(self, context: str | CodeContext) -> CodeContext:
        """Discard a context's state, and kill all that its cells started."""
        return run_sync(self._async.restart_context(context))

    def remove_context(self, context: str | CodeContext) -> None:
        """Like `restart_context`, after which the context is gone."""
        run_sync(self._async.remove_context(context))

"""Handles on the processes of a sandbox."""

import asyncio
import os
import re
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from typing import Any

from ..errors import Conflict, NotFound, Pending, SandfleetError, Undelivered, WaitTimeout
from ..models.guest.processes import (
    ID,
    LONGEST_HOLD,
    ExecResult,
    ProcessSpec,
    ProcessStatus,
    Signal,
    Terminal,
    new_id,
)
from ..models.results import LogChunk
from ..models.spec.units import MIB
from ..transfer.inputs import as_bytes
from ..transport import streams
from ..transport.connections import iter_sync, run_sync
from ..transport.session import ApiSession, deadline_after

OnOutput = Callable[[LogChunk], object]

MOST_OUTPUT = 64 * MIB
_INLINE = 64 * 1024
_SHORTEST_WAIT, _LONGEST_WAIT = 0.05, 5.0


def draft_process(
    command: str | Sequence[str], stdin: bytes | str | None, **fields: Any
) -> tuple[ProcessSpec, bytes]:
    """Return what starts the process, and the input that is too long or not text, and so must follow."""
    given = {name: _path_as_text(value) for name, value in {**fields, "command": command}.items()}
    if isinstance(command, list | tuple):
        given["command"] = [_path_as_text(part) for part in command]
    if isinstance(size := given.get("terminal"), list | tuple) and len(size) == 2:
        given["terminal"] = {"rows": size[0], "cols": size[1]}
    if stdin is None:
        return ProcessSpec.parse_given(given), b""
    if len(content := as_bytes("stdin", stdin)) <= _INLINE:
        with suppress(UnicodeDecodeError):
            return ProcessSpec.parse_given({**given, "stdin": content.decode()}), b""
    return ProcessSpec.parse_given({**given, "interactive": True}), content


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _body(spec: ProcessSpec) -> object:
    return spec.model_dump(mode="json", exclude_defaults=True)


class BoundedOutput:
    """The first `MOST_OUTPUT` bytes that a process or a cell wrote."""

    def __init__(self) -> None:
        self.streams = {"stdout": bytearray(), "stderr": bytearray()}
        self._room, self.truncated = MOST_OUTPUT, False

    def add(self, chunk: LogChunk) -> None:
        if chunk.stream == "notice":
            self.truncated = True
        else:
            self.streams[chunk.stream] += chunk.data[: self._room]
            self.spend(len(chunk.data))

    def spend(self, size: int) -> bool:
        """Returns whether that much still fitted."""
        fits, self._room = size <= self._room, max(self._room - size, 0)
        self.truncated |= not fits
        return fits


class _ProcessOutput(BoundedOutput):
    def __init__(self, output: streams.OutputReader) -> None:
        super().__init__()
        self.output = output

    def result(self) -> ExecResult:
        assert self.output.end
        end = ProcessStatus.model_validate(self.output.end["process"])
        assert end.exit_code is not None
        stdout, stderr = map(bytes, self.streams.values())
        return ExecResult(end.exit_code, stdout, stderr, end.timed_out, self.truncated, end.reason)


class AsyncProcess:
    """`Process` for asyncio. With `followed`, the process waits for this handle to read its output.

    `last_status` is the latest that this handle has seen, at the start or at the end of the output.
    """

    def __init__(
        self, session: ApiSession, sandbox_route: str, id: str, *, followed: bool | float = False
    ) -> None:
        if not re.fullmatch(ID, id):
            raise NotFound(f"no process has the id {id!r:.80}")
        self.id = id
        self.last_status: ProcessStatus | None = None
        self._session, self._sandbox_route = session, sandbox_route
        self._route = f"{sandbox_route}/processes/{id}"
        self._hold = LONGEST_HOLD if followed is True else followed or None
        self._readers: list[str] = []
        self._last_input: streams.InputWriter | None = None
        self._collected: _ProcessOutput | None = None

    def __repr__(self) -> str:
        return f"AsyncProcess({self.id!r})"

    @contextmanager
    def _reader(self) -> Iterator[dict[str, Any]]:
        """A name is used again once it is free, which also lifts what its last user still held."""
        name = self._readers.pop() if self._readers else new_id()
        try:
            yield {"reader": name, "hold": self._hold}
        finally:
            self._readers.append(name)

    def _output(self) -> streams.OutputReader:
        return streams.OutputReader(self._session, f"{self._route}/output")

    def _input(self) -> streams.InputWriter:
        return streams.InputWriter(self._session, f"{self._route}/input")

    async def _request(self, method: str, tail: str = "", **request: Any) -> ProcessStatus:
        self.last_status = await self._session.fetch(ProcessStatus, method, self._route + tail, **request)
        return self.last_status

    async def _start(self, spec: ProcessSpec) -> None:
        with self._reader() as reader:
            self.last_status = await self._session.fetch(
                ProcessStatus, "POST", f"{self._sandbox_route}/processes", params=reader, body=_body(spec)
            )

    async def _run(self, spec: ProcessSpec, stdin: bytes, on_output: OnOutput | None) -> ExecResult:
        output = self._output()
        if not stdin:
            output.begin_with(f"{self._sandbox_route}/exec", _body(spec))
        return await self._collect(output, self._exchange(output, spec if stdin else None, stdin), on_output)

    async def follow(self, on_output: OnOutput | None = None) -> ExecResult:
        """Like `exec` for a process that has started: give its output to `on_output`. A cancel kills it."""
        output = self._output()
        return await self._collect(output, self._exchange(output, None, b""), on_output)

    async def _collect(
        self, output: streams.OutputReader, chunks: AsyncGenerator[LogChunk, None], on_output: OnOutput | None
    ) -> ExecResult:
        """A caller who gives up kills it, since nobody else has its id."""
        collected = _ProcessOutput(output)
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    collected.add(chunk)
                    if on_output:
                        on_output(chunk)
        except (Exception, KeyboardInterrupt, asyncio.CancelledError) as error:
            if isinstance(error, Undelivered) or not isinstance(error, SandfleetError):
                with suppress(SandfleetError):
                    await self.kill(patience=0)
            raise
        return collected.result()

    async def _exchange(
        self, output: streams.OutputReader, start: ProcessSpec | None, stdin: bytes
    ) -> AsyncGenerator[LogChunk, None]:
        if start:
            await self._start(start)
        with self._reader() as reader:
            # Input and output take turns: a process that is full of output takes no more input.
            input, rest, wait = self._input(), memoryview(stdin), _SHORTEST_WAIT
            while rest and input.is_open:
                if taken := await input.offer(rest, close=True, wait=wait):
                    rest = rest[taken:]
                    continue
                wait = min(wait * 2, _LONGEST_WAIT)
                async with aclosing(output.read(follow=False, **reader)) as chunks:
                    async for chunk in chunks:
                        wait = _SHORTEST_WAIT
                        yield chunk
            async with aclosing(output.read(follow=True, **reader)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def status(self) -> ProcessStatus:
        """Whether it runs, or how it ended."""
        return await self._request("GET")

    async def kill(self, *, patience: float | None = None) -> ProcessStatus:
        """Kill it with all that it started, and wait until it is gone. `patience` shortens the retries."""
        return await self._request("POST", "/kill", deadline=deadline_after(patience))

    async def signal(self, number: int) -> None:
        """Send a signal to its process group."""
        await self._request("POST", "/signal", body=Signal.parse({"number": number}).model_dump())

    async def resize(self, rows: int, cols: int) -> None:
        """Set the size of its terminal."""
        await self._request("POST", "/resize", body=Terminal.parse({"rows": rows, "cols": cols}).model_dump())

    async def write(self, data: bytes | str) -> None:
        """Add to the input of a process that is `interactive` or has a terminal."""
        await self._write(as_bytes("data", data), close=False)

    async def close_input(self) -> None:
        """End its input."""
        await self._write(b"", close=True)

    async def _write(self, content: bytes, *, close: bool) -> None:
        # A write that is interrupted leaves its offset unknown, so the next one is a new writer's.
        input, self._last_input = self._last_input or self._input(), None
        if not await input.send(content, close=close):
            raise Conflict(f"the input of process {self.id} is closed: it has ended, or is not `interactive`")
        self._last_input = input

    async def logs(
        self, follow: bool = False, *, notices: bool = False, cursor: int = 0
    ) -> AsyncGenerator[LogChunk, None]:
        """The output that is kept. `follow` goes on to its end, and `notices` marks what was dropped.

        With the `cursor` of a chunk that any client got, it begins after that chunk.
        """
        output = self._output()
        output.cursor = cursor
        with self._reader() as reader:
            async with aclosing(output.read(follow=follow, **reader)) as chunks:
                async for chunk in chunks:
                    if notices or chunk.stream != "notice":
                        yield chunk
        if output.end:
            self.last_status = ProcessStatus.model_validate(output.end["process"])

    async def detach(self) -> None:
        """Let it write on without waiting for this handle to read."""
        self._hold = None
        for name in self._readers:
            output = self._output()
            output.cursor = (await self.status()).output_size
            async for _ in output.read(follow=False, reader=name):
                pass

    async def wait(self, timeout: float | None = None) -> ExecResult:
        """Wait for the end, collecting its output. `timeout` raises, and the process goes on."""
        # Taken out while in use, so that two waits at once do not share a cursor.
        collected, self._collected = self._collected or _ProcessOutput(self._output()), None
        try:
            with self._reader() as reader, suppress(Pending):
                async with aclosing(
                    collected.output.read(follow=True, deadline=deadline_after(timeout), **reader)
                ) as chunks:
                    async for chunk in chunks:
                        collected.add(chunk)
        finally:
            self._collected = collected
        if collected.output.end is None:
            raise WaitTimeout(f"process {self.id} is still running after {timeout:g} s")
        return collected.result()


class Process:
    """A handle on a process in a sandbox. It goes on through freezes, moves and server restarts."""

    def __init__(self, process: AsyncProcess) -> None:
        self._async = process
        self.id = process.id

    def __repr__(self) -> str:
        return f"Process({self.id!r})"

    @property
    def last_status(self) -> ProcessStatus | None:
        """The latest that this handle has seen, as at the start or the end of `logs`. No request."""
        return self._async.last_status

    def status(self) -> ProcessStatus:
        """Whether it runs, or how it ended."""
        return run_sync(self._async.status())

    def detach(self) -> None:
        """Let it write on without waiting for this handle to read."""
        run_sync(self._async.detach())

    def wait(self, timeout: float | None = None) -> ExecResult:
        """Wait for the end, collecting its output. `timeout` raises, and the process goes on."""
        return run_sync(self._async.wait(timeout))

    def follow(self, on_output: OnOutput | None = None) -> ExecResult:
        """Like `exec` for a process that has started: give its output to `on_output`. Ctrl-C kills it."""
        return run_sync(self._async.follow(on_output))

    def kill(self, *, patience: float | None = None) -> ProcessStatus:
        """Kill it with all that it started, and wait until it is gone. `patience` shortens the retries."""
        return run_sync(self._async.kill(patience=patience))

    def signal(self, number: int) -> None:
        """Send a signal to its process group."""
        run_sync(self._async.signal(number))

    def logs(
        self, follow: bool = False, *, notices: bool = False, cursor: int = 0
    ) -> Generator[LogChunk, None, None]:
        """The output that is kept. `follow` goes on to its end, and `notices` marks what was dropped.

        With the `cursor` of a chunk that any client got, it begins after that chunk.
        """
        return iter_sync(self._async.logs(follow, notices=notices, cursor=cursor))

    def write(self, data: bytes | str) -> None:
        """Add to the input of a process that is `interactive` or has a terminal."""
        run_sync(self._async.write(data))

    def close_input(self) -> None:
        """End its input."""
        run_sync(self._async.close_input())

    def resize(self, rows: int, cols: int) -> None:
        """Set the size of its terminal."""
        run_sync(self._async.resize(rows, cols))

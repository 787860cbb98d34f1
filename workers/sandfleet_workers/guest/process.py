"""A command that runs in a guest."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from dataclasses import dataclass

from pydantic import BaseModel, Field, ValidationError

from sandfleet_store.runtime.aio import racing
from sandfleet_templates.agent import messages
from sandfleet_workers.guest.call import GuestCall
from sandfleet_workers.guest.errors import GuestError, printable

_STREAMS = {messages.DATA: 1, messages.STDERR: 2}


@dataclass(frozen=True)
class Exit:
    code: int  # 128 + N after signal N
    signal: int | None = None
    reason: str | None = None  # a limit that the command ran into before it failed


class _ExitReport(BaseModel, strict=True):
    code: int = Field(ge=0, le=255)
    signal: int | None = Field(ge=1, le=64)
    reason: str | None


class GuestProcess:
    """If the guest could not set the command up, `output` and `wait` raise GuestError."""

    def __init__(self, call: GuestCall, stdin: AsyncIterable[bytes] | None) -> None:
        self.number = call.number
        self.starved = call.channel.starved
        self._call = call
        self._feeder = None
        if stdin is not None and not call.state.input_ended:
            self._feeder = asyncio.create_task(self._feed(stdin))

    @property
    def input_offset(self) -> int:
        """How much of its standard input has been taken, even by a `write` that was then cancelled."""
        return self._call.state.input_offset

    async def pid(self) -> int | None:
        """For one that was asked to tell it. None if it could not start."""
        state = self._call.state
        with suppress(GuestError):
            await self._call.until(lambda: state.pid or state.exit is not None)
        return state.pid

    async def write(self, data: bytes) -> None:
        """Wait while the command is behind with its input. What it can no longer read is discarded."""
        sent = await self._call.write(data)
        self._call.state.input_offset += len(data) - sent

    def close_input(self) -> None:
        """On a terminal, this types Ctrl-D."""
        self._call.end_input()

    async def output(self) -> AsyncIterator[tuple[int, bytes]]:
        """Yield 1 or 2 with the bytes written there. A command whose output nobody reads soon blocks.

        The channel keeps the command until a reader gets to the end. One that stops early loses nothing.
        """
        try:
            while message := await self._call.receive():
                kind, data = message
                if kind not in _STREAMS:
                    raise self._call.violated("it sent something else as a command's output")
                yield _STREAMS[kind], data
        except GuestError:
            self.close()
            raise
        self.close()

    async def wait(self) -> Exit:
        """Wait until the process itself has ended. Output may still be waiting to be read."""
        state = self._call.state
        await self._call.until(lambda: state.exit is not None)
        try:
            report = _ExitReport.model_validate_json(state.exit or b"")
        except ValidationError:
            raise self._call.violated("it gave no valid exit status") from None
        return Exit(report.code, report.signal, printable(report.reason) if report.reason else None)

    async def kill(self) -> None:
        """Kill everything that the command started, and wait until it is gone."""
        await self._ask("kill")

    async def signal(self, number: int) -> None:
        """Signal the command's process group, unless the command has ended."""
        await self._ask("signal", signal=number)

    async def disown(self) -> None:
        """Leave the command running by itself. It seems to end with 0, and its output is discarded."""
        await self._ask("disown")

    async def resize(self, rows: int, cols: int) -> None:
        await self._ask("resize", size=(rows, cols))

    def close(self) -> None:
        """Give up the rest of the output, and have the command killed if it still runs."""
        self._call.close()

    async def _ask(self, op: str, **fields: object) -> None:
        await self._call.channel.request({"op": op, "command": self.number, **fields})

    async def _feed(self, stdin: AsyncIterable[bytes]) -> None:
        # The source may be waiting for input that never comes, so it must not outlive the process.
        ended = self._call.until(lambda: self._call.state.exit is not None)
        async with racing(self._call.feed(stdin), ended) as (feeding, _):
            error = feeding.exception() if feeding.done() else None
        if isinstance(error, Exception):  # the command must not take a broken input for a complete one
            self._call.fail(error)
            self._call.close()

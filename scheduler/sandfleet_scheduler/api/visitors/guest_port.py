"""A TCP connection from this server to a guest's port, over the worker's actions for a forward."""

import asyncio
import base64
import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from sandfleet.errors import Conflict, NotFound, Pending, SandfleetError
from sandfleet.models.guest.processes import ConnectionSpec, InputStatus
from sandfleet_store.ledger.jobs.record import SandboxLocation

from ...relay.control import SandboxControl
from ...relay.worker_client import SandboxNotOnWorker, WorkerConnectionBroken
from ..middleware.turns import Turn
from .visit import BadGateway

_INTERRUPTED = (SandboxNotOnWorker, WorkerConnectionBroken)
_KEEP_TRYING, _PAUSE = 30.0, 0.1
_CLOSE_WITHIN = 5.0


class GuestPort:
    """It lasts through a snapshot or a fork. A freeze ends it, and only `open` resumes a sandbox."""

    def __init__(self, sandbox: SandboxControl, spec: ConnectionSpec, turn: Turn) -> None:
        self._sandbox, self._spec, self._turn = sandbox, spec, turn
        self._scale = sandbox.backends.settings.deadline_scale
        self._location: SandboxLocation | None = None
        self._answer: AsyncGenerator[bytes, None] | None = None
        self._unparsed = bytearray()
        self._cursor = self._offset = 0
        self._ended = False

    async def open(self, location: SandboxLocation | None) -> None:
        """Wait for as long as that takes. `location` is where the sandbox was just seen."""
        body, stale = self._spec.model_dump_json(exclude_none=True).encode(), None
        while True:
            try:
                self._location = location or await self._sandbox.locate(stale)
                await self._call("connect", {}, body)
                return
            except Conflict:
                service = f" of the service {self._spec.service}" if self._spec.service else ""
                raise BadGateway(f"Nothing answers on port {self._spec.port}{service}.") from None
            except (*_INTERRUPTED, Pending):
                location, stale = None, self._location
                await asyncio.sleep(_PAUSE)

    async def write(self, data: bytes) -> bool:
        """Return when all has been taken, or False if the guest has stopped reading."""
        since = time.monotonic()
        while data:
            try:
                answer = await self._call("send", {"id": self._spec.id, "offset": self._offset}, data)
            except _INTERRUPTED:
                await self._await_return(since)
                continue
            except NotFound:
                return False
            status, since = InputStatus.model_validate_json(answer), time.monotonic()
            data, self._offset = data[status.offset - self._offset :], status.offset
            if not status.open:
                return False
        return True

    async def read(self) -> bytes:
        """The next bytes, or none when the guest has closed its side."""
        since = time.monotonic()
        while not self._ended:
            if not (line := await self._next_line()):
                await self._await_return(since)
                continue
            event, since = json.loads(line), time.monotonic()
            self._cursor, self._ended = event["cursor"], event["stream"] == "end"
            if event.get("error") or event["stream"] == "dropped":
                raise _broken()
            if event["stream"] == "pause":  # the next request frees what this one has delivered
                await self._finish_answer()
            if "data" in event:
                return base64.b64decode(event["data"])
        return b""

    async def close(self) -> None:
        """Also after an `open` that was cancelled: a connection that is left keeps the sandbox awake."""
        with suppress(SandfleetError, SandboxNotOnWorker, TimeoutError):
            try:
                async with asyncio.timeout(_CLOSE_WITHIN * self._scale):
                    while self._location:
                        with suppress(*_INTERRUPTED):
                            await self._call("disconnect", {"id": self._spec.id})
                            return await self._finish_answer()
                        await self._await_return(time.monotonic())
            finally:
                if self._answer:
                    await self._answer.aclose()
        return None

    async def _call(self, action: str, query: dict[str, object], body: bytes = b"") -> bytes:
        assert self._location
        self._turn.end()  # the worker may take long
        async with aclosing(self._sandbox.workers.stream(self._location, action, query, body)) as chunks:
            return b"".join([chunk async for chunk in chunks])

    async def _next_line(self) -> bytes | None:
        """None if the worker's answer broke off."""
        assert self._location
        query = {"id": self._spec.id, "cursor": self._cursor, "follow": True}
        self._answer = self._answer or self._sandbox.workers.stream(self._location, "receive", query)
        searched = 0
        while (end := self._unparsed.find(b"\n", searched)) < 0:
            searched = len(self._unparsed)
            self._turn.end()
            try:
                self._unparsed += await anext(self._answer)
            except (*_INTERRUPTED, StopAsyncIteration):
                self._answer, self._unparsed = None, bytearray()
                return None
            except NotFound:
                raise _broken() from None
            await self._turn.take()
        line = bytes(self._unparsed[:end])
        del self._unparsed[: end + 1]
        return line

    async def _finish_answer(self) -> None:
        """Only an answer that is read to its end leaves the connection to the worker fit for another."""
        if self._answer:
            with suppress(*_INTERRUPTED):
                async for _ in self._answer:
                    pass
            self._answer = None

    async def _await_return(self, since: float) -> None:
        """A worker takes no requests for a sandbox while it saves it."""
        await asyncio.sleep(_PAUSE)
        moved = (await self._sandbox.record()).location != self._location
        if moved or time.monotonic() - since > _KEEP_TRYING * self._scale:
            raise _broken()


def _broken() -> BadGateway:
    return BadGateway("The connection to the application broke.")

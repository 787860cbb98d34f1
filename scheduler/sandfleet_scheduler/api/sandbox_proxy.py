"""Take a client's request to wherever its sandbox runs, through a freeze or a move."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypedDict, Unpack

from fastapi import Depends, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from sandfleet.errors import Pending, Unavailable
from sandfleet.models.guest.files import FileQuery, readable
from sandfleet.models.guest.processes import PathQuery, ProcessSpec
from sandfleet_store.ledger import Ledger
from sandfleet_store.ledger.jobs.record import SandboxLocation
from sandfleet_store.policy import program_violation

from ..admission.policy import describe_command, refuse_violation
from ..relay.control import SandboxControl, unless_unreachable
from ..relay.worker_client import SandboxNotOnWorker, WorkerConnectionBroken
from .auth import Caller, Submitter
from .long_polls import LongPolls
from .middleware.calls import current
from .services import Sandbox, Shared
from .streams import streamed

_KEEP_TRYING = 20.0
_CHECK_TOKEN_EVERY = 10.0


class _Answer(NamedTuple):
    location: SandboxLocation
    first: bytes
    rest: AsyncGenerator[bytes, None]


class _Request(TypedDict, total=False):
    id: str  # of a process or a connection
    options: BaseModel
    body: BaseModel | bytes


@dataclass
class SandboxProxy:
    """Every action is safe to repeat, but for one whose body is streamed."""

    sandbox: SandboxControl
    caller: Caller
    ledger: Ledger
    polls: LongPolls
    _last_seen: SandboxLocation | None = None  # saves a second look at the ledger

    def hold_open(self) -> None:
        """Before anything is done, for a request that lasts as long as the guest or the client likes."""
        current.get().hold("stream")

    async def audit(self, event: str, /, **fields: Any) -> None:
        """Before the request goes on, so that nothing happens which the audit trail lacks."""
        record = await self.sandbox.record()
        self._last_seen = None if record.cancel or record.paused else record.location
        await self.ledger.audit.note(record.tenant, event, record.id, self.caller.name, **fields)

    async def audit_file(self, event: str, where: FileQuery | PathQuery, /, **fields: Any) -> None:
        await self.audit(event, path=readable(where.path), user=where.user, service=where.service, **fields)

    async def check_command(self, spec: ProcessSpec) -> None:
        noted = {"process": spec.id, "user": spec.user, "service": spec.service}
        await self.check_program(spec.argv, "sandbox.command", **noted)

    async def check_program(self, argv: list[str], event: str, /, **fields: Any) -> None:
        tenant = await self.ledger.tenants.known(self.caller.tenant)
        refuse_violation(tenant, program_violation(tenant.rules.policy, argv[0]))
        await self.audit(event, **fields, **describe_command(argv))

    async def call(self, action: str, **request: Unpack[_Request]) -> Response:
        _, first, rest = await self._open(action, request)
        return Response(first + b"".join([chunk async for chunk in rest]), media_type="application/json")

    async def stream(self, action: str, media_type: str, **request: Unpack[_Request]) -> StreamingResponse:
        return await streamed(self._watched(await self._open(action, request)), media_type)

    async def upload(self, action: str, options: BaseModel, body: AsyncIterable[bytes]) -> None:
        """The body cannot be sent twice, so the sandbox is first held awake by a request that can."""
        stay, query = await self._open("stay", {}), options.model_dump(exclude_defaults=True)
        async with aclosing(stay.rest):
            try:
                async for _ in self.sandbox.workers.stream(stay.location, action, query, body):
                    pass
            except SandboxNotOnWorker:
                raise Unavailable(
                    f"sandbox {self.sandbox.id} stopped during the upload; send it again"
                ) from None

    async def _open(self, action: str, request: _Request) -> _Answer:
        options, body = request.get("options"), request.get("body", b"")
        query = options.model_dump(exclude_defaults=True) if options else {}
        query |= {"id": request["id"]} if "id" in request else {}
        content = body if isinstance(body, bytes) else body.model_dump_json(exclude_defaults=True).encode()
        deadline, pause = time.monotonic() + _KEEP_TRYING, 0.01
        location = self._last_seen or await self.sandbox.locate()
        while True:
            current.get().turn.end()  # the worker may take long
            chunks = self.sandbox.workers.stream(location, action, query, content)
            try:
                return _Answer(location, await anext(chunks, b""), chunks)
            except (SandboxNotOnWorker, WorkerConnectionBroken) as error:
                failure, stale = error, location
            self.polls.check_open()
            with unless_unreachable(failure):
                if time.monotonic() >= deadline:
                    raise Pending(f"sandbox {self.sandbox.id} is being frozen or moved; ask again")
                location = await self.sandbox.locate(
                    stale if isinstance(failure, SandboxNotOnWorker) else None
                )
            if location == stale:
                await asyncio.sleep(pause := min(pause * 2, 1.0))

    async def _watched(self, answer: _Answer) -> AsyncGenerator[bytes, None]:
        checked, turn = time.monotonic(), current.get().turn
        async with aclosing(answer.rest):
            yield answer.first
            turn.end()
            async for chunk in answer.rest:
                self.polls.check_open()
                if time.monotonic() - checked >= _CHECK_TOKEN_EVERY:
                    checked = time.monotonic()
                    await self.caller.recheck(self.ledger.tokens)
                yield chunk
                turn.end()


async def _proxy(sandbox: Sandbox, caller: Submitter, services: Shared) -> SandboxProxy:
    return SandboxProxy(sandbox, caller, services.ledger, services.polls)


Proxy = Annotated[SandboxProxy, Depends(_proxy)]

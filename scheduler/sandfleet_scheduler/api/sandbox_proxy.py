"""Take a client's request to wherever its sandbox runs, through a freeze or a move."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from sandfleet.errors import Pending, Unavailable
from sandfleet.models.processes import ProcessSpec
from sandfleet_store.ledger.jobs.record import SandboxLocation
from sandfleet_store.policy import program_violation

from ..admission.policy import describe_command, refuse_violation
from ..relay.control import running, unless_unreachable
from ..relay.worker_client import SandboxNotOnWorker, WorkerConnectionBroken
from .auth import Caller, Submitter, identify
from .middleware.calls import current
from .services import Services, Shared
from .streams import streamed

_KEEP_TRYING = 20.0
_CHECK_TOKEN_EVERY = 10.0


@dataclass(frozen=True)
class _Opened:
    place: SandboxLocation
    first: bytes
    rest: AsyncGenerator[bytes, None]


def _query(options: BaseModel | None, id: str | None = None) -> dict[str, Any]:
    given = options.model_dump(exclude_defaults=True) if options else {}
    return {**given, "id": id} if id else given


@dataclass
class SandboxProxy:
    """Every action is safe to repeat, but for one whose body is streamed."""

    context: Services
    caller: Caller
    sandbox_id: str
    _last_seen: SandboxLocation | None = None  # saves a second look at the ledger

    def hold_open(self) -> None:
        """Before anything is done, for a request that lasts as long as the guest or the client likes."""
        current.get().hold("stream")

    async def note(self, event: str, /, **fields: Any) -> None:
        """Before the request goes on, so that nothing happens which the audit trail lacks."""
        record = await self.context.records.get(self.caller.tenant, self.sandbox_id, "sandbox")
        self._last_seen = None if record.cancel else record.location
        await self.context.ledger.audit.note(
            self.caller.tenant, event, self.sandbox_id, self.caller.name, **fields
        )

    async def permit(self, spec: ProcessSpec) -> None:
        tenant = await self.context.tenant(self.caller.tenant)
        refuse_violation(tenant, program_violation(tenant.rules.policy, spec.argv[0]))
        await self.note("sandbox.command", process=spec.id, **describe_command(spec.argv))

    async def call(
        self,
        action: str,
        *,
        id: str | None = None,
        options: BaseModel | None = None,
        body: BaseModel | bytes = b"",
    ) -> Response:
        opened = await self._open(action, _query(options, id), body)
        document = opened.first + b"".join([chunk async for chunk in opened.rest])
        return Response(document, media_type="application/json")

    async def stream(
        self,
        action: str,
        media_type: str,
        *,
        id: str | None = None,
        options: BaseModel | None = None,
        body: BaseModel | bytes = b"",
    ) -> StreamingResponse:
        return await streamed(self._watched(await self._open(action, _query(options, id), body)), media_type)

    async def upload(self, action: str, options: BaseModel, body: AsyncIterable[bytes]) -> None:
        """The body cannot be sent twice, so the sandbox is first held awake by a request that can."""
        stay = await self._open("stay", {}, b"")
        async with aclosing(stay.rest):
            try:
                async for _ in self.context.relay.stream(stay.place, action, _query(options), body):
                    pass
            except SandboxNotOnWorker:
                raise Unavailable(
                    f"sandbox {self.sandbox_id} stopped during the upload; send it again"
                ) from None

    async def _open(self, action: str, query: dict[str, Any], body: BaseModel | bytes) -> _Opened:
        content = body if isinstance(body, bytes) else body.model_dump_json(exclude_defaults=True).encode()
        context, tenant = self.context, self.caller.tenant
        deadline, pause = time.monotonic() + _KEEP_TRYING, 0.01
        place = self._last_seen or await running(context, tenant, self.sandbox_id)
        while True:
            current.get().turn.end()  # the worker may take long
            chunks = context.relay.stream(place, action, query, content)
            try:
                return _Opened(place, await anext(chunks, b""), chunks)
            except (SandboxNotOnWorker, WorkerConnectionBroken) as error:
                failure = error
            context.check_open()
            with unless_unreachable(failure):
                if time.monotonic() >= deadline:
                    raise Pending(f"sandbox {self.sandbox_id} is being frozen or moved; ask again")
                stale = place
                place = await running(
                    context,
                    tenant,
                    self.sandbox_id,
                    stale=None if isinstance(failure, WorkerConnectionBroken) else stale,
                )
            if place == stale:
                await asyncio.sleep(pause := min(pause * 2, 1.0))

    async def _watched(self, opened: _Opened) -> AsyncGenerator[bytes, None]:
        checked, turn = time.monotonic(), current.get().turn
        async with aclosing(opened.rest):
            yield opened.first
            turn.end()
            async for chunk in opened.rest:
                self.context.check_open()
                if time.monotonic() - checked >= _CHECK_TOKEN_EVERY:
                    checked = time.monotonic()
                    await identify(self.context, self.caller.token)  # a revoked token ends its streams too
                yield chunk
                turn.end()


async def _reach(sandbox_id: str, caller: Submitter, context: Shared) -> SandboxProxy:
    return SandboxProxy(context, caller, sandbox_id)


ProxiedSandbox = Annotated[SandboxProxy, Depends(_reach)]

"""What `Sandbox` and `AsyncSandbox` do, written once."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from typing import Any, Self

from .errors import Conflict, Pending, SandfleetError, Unavailable
from .models.processes import ExecResult, ProcessList, ProcessStatus
from .models.results import LogChunk
from .models.sandboxes import Extend, Fork, SandboxPage, SandboxSpec, SandboxStatus, Snapshot, TakeSnapshot
from .models.validation import RequestModel
from .processes import ProcessCore, draft
from .transfer.sandbox_files import SandboxFiles
from .transport.forward import Forward, OnError, forwarding
from .transport.session import ApiSession, route_of


async def _create(session: ApiSession, route: str, request: RequestModel) -> Any:
    headers = {"sandfleet-request-id": secrets.token_hex(16)}
    body = request.model_dump(mode="json", exclude_unset=True)
    return await session.call("POST", route, body=body, headers=headers)


class SandboxCore:
    def __init__(self, session: ApiSession, id: str) -> None:
        self.id = id
        self._session, self._route = session, route_of("sandbox", "sandboxes", id)
        self.files = SandboxFiles(session, self._route)

    @classmethod
    async def create(
        cls, session: ApiSession, fields: Mapping[str, Any], waiting: Callable[[str], object] | None = None
    ) -> tuple[Self, SandboxStatus]:
        """Return when it runs. If the wait fails or is interrupted, no sandbox is left."""
        box = cls(session, (await _create(session, "/v1/sandboxes", SandboxSpec.parse(fields)))["id"])
        try:
            if waiting:
                try:
                    return box, await box._step("POST", "/resume", deadline=0)
                except (Pending, Unavailable) as why:
                    waiting(str(why))
            return box, await box.resume(disk_only=False)
        except (Exception, KeyboardInterrupt, asyncio.CancelledError):
            with suppress(SandfleetError):
                await box._step("DELETE", deadline=0)
            raise

    def other(self, id: str) -> Self:
        return type(self)(self._session, id)

    async def _step(self, method: str, tail: str = "", **request: Any) -> SandboxStatus:
        return SandboxStatus.model_validate(await self._session.call(method, self._route + tail, **request))

    async def status(self) -> SandboxStatus:
        return await self._step("GET")

    async def freeze(self) -> SandboxStatus:
        return await self._step("POST", "/freeze")

    async def resume(self, *, disk_only: bool) -> SandboxStatus:
        return await self._step("POST", "/resume", body={"disk_only": disk_only})

    async def extend(self, lifetime: float | str | None) -> SandboxStatus:
        return await self._step("POST", "/extend", body=Extend.parse({"lifetime": lifetime}).model_dump())

    async def destroy(self) -> SandboxStatus:
        return await self._step("DELETE")

    async def snapshot(self, expires: float | str | None) -> Snapshot:
        request = TakeSnapshot.parse({"expires": expires})
        return Snapshot.model_validate(await _create(self._session, f"{self._route}/snapshot", request))

    async def fork(self, count: int) -> list[SandboxStatus]:
        page = await _create(self._session, f"{self._route}/fork", Fork.parse({"count": count}))
        return SandboxPage.model_validate(page).sandboxes

    async def exec(
        self, fields: Mapping[str, Any], on_output: Callable[[LogChunk], object] | None = None
    ) -> ExecResult:
        spec, stdin = draft(fields)
        return await self.process(spec.id, followed=True).run(spec, stdin, on_output)

    async def spawn(self, fields: Mapping[str, Any], *, followed: bool) -> ProcessCore:
        spec, stdin = draft(fields)
        process = self.process(spec.id, followed=followed)
        await process.start(spec)
        if stdin:
            with suppress(Conflict):  # it need not read all of its input
                await process.write(stdin, close=not (fields.get("interactive") or spec.terminal))
        return process

    def process(self, id: str, *, followed: bool = False) -> ProcessCore:
        return ProcessCore(self._session, self._route, id, followed=followed)

    async def processes(self) -> list[ProcessStatus]:
        return ProcessList.model_validate(
            await self._session.call("GET", f"{self._route}/processes")
        ).processes

    def forward(
        self, port: int, local: Forward, on_error: OnError | None
    ) -> AbstractAsyncContextManager[Forward]:
        return forwarding(self._session, self._route, port, local, on_error)


async def sandboxes(
    session: ApiSession, state: str | None, labels: Mapping[str, str] | None, limit: int | None
) -> AsyncGenerator[SandboxStatus, None]:
    params = {"state": state, "label": [f"{name}={value}" for name, value in (labels or {}).items()]}
    async with aclosing(session.pages("sandboxes", params, limit)) as items:
        async for item in items:
            yield SandboxStatus.model_validate(item)


async def snapshots(session: ApiSession, limit: int | None) -> AsyncGenerator[Snapshot, None]:
    async with aclosing(session.pages("snapshots", {}, limit)) as items:
        async for item in items:
            yield Snapshot.model_validate(item)


async def remove_snapshot(session: ApiSession, id: str) -> Snapshot:
    return Snapshot.model_validate(await session.call("DELETE", route_of("snapshot", "snapshots", id)))

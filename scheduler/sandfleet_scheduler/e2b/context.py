"""What the front's routes get: the native API, as their caller may use it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

from fastapi import Depends, Request
from starlette.types import ASGIApp

from sandfleet import AsyncClient, AsyncSandbox, SandboxStatus
from sandfleet.errors import NotFound

from ..api.auth import Caller
from ..api.services import Services
from .access import Access
from .errors import NoRoom, no_sandbox
from .ids import native_id
from .in_process import client_for


@dataclass(frozen=True)
class Front:
    """What all requests share."""

    services: Services
    api: ASGIApp
    access: Access


@dataclass(frozen=True)
class Session:
    """One request's. All that it does goes through `fleet`, and so past the native API's checks."""

    front: Front
    caller: Caller

    @cached_property
    def fleet(self) -> AsyncClient:
        return client_for(self.front.api, self.caller)

    async def find(self, id: str) -> tuple[AsyncSandbox, SandboxStatus]:
        """Raises NotFound for one that is destroyed too, as E2B keeps no record of those."""
        box = await self.fleet.get_sandbox(native_id(id), check=False)
        try:
            status = await box.status()
        except NotFound:
            raise no_sandbox(id) from None
        if status.state == "destroyed":
            raise no_sandbox(id, status.reason or "")
        return box, status

    @asynccontextmanager
    async def waiting_for(self, box: AsyncSandbox) -> AsyncIterator[None]:
        """Ends a wait for room before E2B's SDKs give up on the request, and says why."""
        patience = self.front.services.settings.e2b_wait
        try:
            async with asyncio.timeout(patience):
                yield
        except TimeoutError:
            status = await box.status()
            why = "it needs an approval" if status.state == "held" else status.waiting
            why = why or "its worker is still starting it, or building its template"
            raise NoRoom(f"the sandbox did not start within {patience:g} s: {why}") from None


async def _session(request: Request) -> Session:
    return Session(request.app.state.front, request.scope["caller"])


Current = Annotated[Session, Depends(_session)]

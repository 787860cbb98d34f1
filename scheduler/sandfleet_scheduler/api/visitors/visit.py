"""One visitor's request, and the limits of the tenant whose link it came with."""

import asyncio
import time
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from sandfleet.errors import NotFound, SandfleetError
from sandfleet.models.spec.units import MIB
from sandfleet_store.ledger.accounts.tenants import Tenants
from sandfleet_store.runtime.settings import Settings

from ..middleware.calls import ClientGone, HttpCall
from ..middleware.tenant_limits import TenantLimits, TenantLoad
from .addresses import WebOrigin
from .connection import SwitchableConnection

_BURST = 0.25  # seconds of `visitor_rate` that a tenant can save up


class BadGateway(SandfleetError):
    """The guest gave no answer that can be passed on. The text is for the visitor."""

    code = "bad_gateway"
    status = 502
    media_type = "text/plain"


class VisitorLimits(TenantLimits):
    """Visitors use their tenant's time, but have places of their own, so it can always revoke a link."""

    def __init__(self, tenants: Tenants, members: TenantLimits, rate: float) -> None:
        super().__init__(tenants)
        self._members, self._rate = members, rate * MIB
        self._paid_until: dict[TenantLoad, float] = {}
        self.unknown = TenantLoad(members.turns)

    def of(self, tenant: str) -> TenantLoad:
        load = super().of(tenant)
        load.account = self._members.of(tenant).account
        return load

    async def refresh(self, load: TenantLoad) -> None:
        if load.tenant:
            await self._members.refresh(member := self._members.of(load.tenant))
            load.max_requests, load.max_waiting = member.max_requests, member.max_waiting

    def delay_for(self, load: TenantLoad, size: int) -> float:
        """The seconds until that many more bytes may pass."""
        now = time.monotonic()
        self._paid_until[load] = max(self._paid_until.get(load, 0.0), now - _BURST) + size / self._rate
        return self._paid_until[load] - now


class Visit:
    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        limits: VisitorLimits,
        settings: Settings,
        on_status: Callable[[int], None],
    ) -> None:
        self.scope, self.headers, self.origin = scope, Headers(scope=scope), WebOrigin.of(scope)
        self.connection: SwitchableConnection = scope["state"].pop("connection")
        self.has_body = "transfer-encoding" in self.headers or int(self.headers.get("content-length", 0)) > 0
        self.call = HttpCall(
            limits.unknown,
            self.connection,
            receive,
            self._write,
            settings.client_timeout,
            urgent=False,
            has_body=self.has_body,
        )
        self.begun = self.answered = False
        self.last_active = time.monotonic()
        self._send, self._limits, self._secret = send, limits, ""
        self._on_status = on_status

    async def admit(self, secret: str) -> None:
        """A link that was seen before is limited first and checked then, so a flood never reaches Redis."""
        self._secret = secret
        await self._count_against(self._limits.expected(secret))
        await self.call.turn.take()
        if self.call.gone:
            raise ClientGone("the visitor has hung up")

    async def accept(self, tenant: str) -> None:
        if self.call.load.tenant != tenant:
            await self._count_against(self._limits.remember(self._secret, tenant))
        self.call.hold("stream")

    def reject(self) -> NotFound:
        """The link no longer counts against its tenant, so revoking a flooded one frees the others."""
        self._limits.forget(self._secret)
        return NotFound("This link is wrong, has expired, or was revoked.")

    async def _count_against(self, load: TenantLoad) -> None:
        await self._limits.refresh(load)
        self.call.admit(load)

    async def pace(self, size: int) -> None:
        """Call for the bytes that pass in either direction."""
        self.last_active = time.monotonic()
        if size and (delay := self._limits.delay_for(self.call.load, size)) > 0:
            self.call.turn.end()
            await asyncio.sleep(delay)

    async def send(self, message: Message) -> None:
        """As in ASGI. After the status 101, the body is all that the connection still carries."""
        await self.pace(len(message.get("body", b"")))
        await self.call.send(message)

    async def _write(self, message: Message) -> None:
        last = message["type"] == "http.response.body" and not message.get("more_body")
        self.begun = True
        if status := message.get("status"):
            self._on_status(status)
        if self.connection.switched.is_set():
            await self.connection.write(message["body"], last=last)
        elif message.get("status") == 101:
            self.connection.switch(message["headers"])
        else:
            await self._send(message)
        self.answered = last

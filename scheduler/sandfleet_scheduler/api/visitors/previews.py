"""Serve a visit to a preview URL, for as long as that URL is valid."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import NamedTuple
from weakref import WeakValueDictionary

from sandfleet.errors import Forbidden, Pending
from sandfleet.models.guest.processes import ConnectionSpec
from sandfleet.models.links import preview_id
from sandfleet_store.ledger.events import Notifications, Watch
from sandfleet_store.ledger.jobs.record import SandboxLocation
from sandfleet_store.runtime.aio import racing, uncancellable

from ..services import Services
from .addresses import WebOrigin
from .exchange import Exchange
from .guest_port import GuestPort
from .headers import HeaderRules
from .visit import BadGateway, Visit

# Of the 128 connections that a sandbox can have, so that some are left for its owner's forwards.
MOST_CONNECTIONS = 96
_READY_WITHIN = 60.0
_RECHECK = 5.0  # in case the notification of a revocation is lost
_LAST_BYTES_WITHIN = 1.0


class OpenPort(NamedTuple):
    """What a visitor's address leads to."""

    tenant: str
    sandbox: str
    spec: ConnectionSpec
    keep_host: bool
    location: SandboxLocation | None  # where the sandbox was just seen
    is_valid: Callable[[], Awaitable[bool]]
    expires_at: float = math.inf
    host_mask: str | None = None  # the `Host` that the guest is to see


# Takes the first label of the host's name. It must `admit` and `accept` the visit, or raise.
FindPort = Callable[[Visit, str], Awaitable[OpenPort]]


class Previews:
    def __init__(self, services: Services, notifications: Notifications) -> None:
        self._services, self._notifications = services, notifications
        self._links, self._settings = services.ledger.links, services.settings
        self._places = WeakValueDictionary[str, asyncio.Semaphore]()  # by sandbox

    async def find(self, visit: Visit, label: str) -> OpenPort:
        await visit.admit(label)
        if not (preview := await self._links.preview(id := preview_id(label))):
            raise visit.reject()
        record = await self._services.ledger.jobs.find(preview.tenant, preview.sandbox)
        if not record or record.done or record.cancel:
            raise visit.reject()
        await visit.accept(preview.tenant)

        async def is_valid() -> bool:
            return bool(await self._links.preview(id))

        spec = ConnectionSpec(port=preview.port, service=preview.service)
        location, ends = None if record.paused else record.location, preview.expires_at.timestamp()
        return OpenPort(preview.tenant, preview.sandbox, spec, preview.keep_host, location, is_valid, ends)

    async def serve(self, visit: Visit, label: str, find: FindPort) -> None:
        services, turn = self._services, visit.call.turn
        async with AsyncExitStack() as stack:
            revoked = stack.enter_context(self._notifications.watch([f"revoked:{preview_id(label)}"]))
            port = await find(visit, label)
            await self._check_origin(visit, label, port.sandbox)

            guest = GuestPort(services.sandbox(port.tenant, port.sandbox), port.spec, turn)
            public = (services.addresses.wildcard(visit.origin) or visit.origin).below(label)
            rules = HeaderRules(public, port.spec.port, port.keep_host, port.host_mask)
            exchange = Exchange(visit, guest, rules, self._settings.max_upload)

            async def relay() -> None:
                await self._connect(stack, visit, port, guest)
                async with racing(
                    turn.measure(exchange.outwards()), turn.measure(exchange.inwards())
                ) as both:
                    next(each for each in both if each.done()).result()

            guard = turn.measure(self._guard(visit, port, revoked))
            async with racing(turn.measure(relay()), guard, _hang_up(visit)) as steps:
                next(each for each in steps if each.done()).result()

    async def _check_origin(self, visit: Visit, label: str, sandbox: str) -> None:
        """A page of one sandbox never calls another, even one that allows every origin."""
        other = self._services.addresses.label(WebOrigin.parse(visit.headers.get("origin", "")))
        if other is not None and other != label and not other.endswith(f"-{sandbox.replace('_', '')}"):
            caller = await self._links.preview(preview_id(other))
            if not caller or caller.sandbox != sandbox:
                raise Forbidden("A page of another sandbox cannot call this one.")

    async def _connect(self, stack: AsyncExitStack, visit: Visit, port: OpenPort, guest: GuestPort) -> None:
        places = self._places.setdefault(port.sandbox, asyncio.Semaphore(MOST_CONNECTIONS))
        try:
            async with asyncio.timeout(_READY_WITHIN * self._settings.deadline_scale):
                visit.call.turn.end()
                await stack.enter_async_context(places)
                stack.push_async_callback(lambda: uncancellable(visit.call.turn.measure(guest.close())))
                await guest.open(port.location)
        except TimeoutError:
            raise Pending("the sandbox has not started, or has no connection to spare") from None
        visit.last_active = time.monotonic()

    async def _guard(self, visit: Visit, port: OpenPort, revoked: Watch) -> None:
        """Raise when the visit must end."""
        quiet = self._settings.preview_timeout
        while (valid_for := port.expires_at - time.time()) > 0:
            if (patience := visit.last_active + quiet - time.monotonic()) <= 0:
                raise BadGateway(f"The application has not answered in {quiet:g} s.")
            await revoked.wait(min(valid_for, patience, _RECHECK))
            self._services.polls.check_open()
            if not await port.is_valid():
                break
        raise visit.reject()


async def _hang_up(visit: Visit) -> None:
    await visit.connection.closed.wait()
    if visit.connection.switched.is_set():  # its closing frame is still on the way to the guest
        await asyncio.sleep(_LAST_BYTES_WITHIN)

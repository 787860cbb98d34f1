"""Serve a visit to a preview URL, for as long as that URL is valid."""

import asyncio
import time
from contextlib import AsyncExitStack
from weakref import WeakValueDictionary

from sandfleet.errors import Forbidden, Pending
from sandfleet.models.links import Preview, preview_id
from sandfleet.models.processes import ConnectionSpec
from sandfleet_store.ledger.events import Notifications, Watch
from sandfleet_store.ledger.jobs.record import SandboxLocation
from sandfleet_store.runtime.aio import racing, uncancellable

from ..services import Services
from .addresses import Origin
from .exchange import Exchange
from .guest_port import GuestPort
from .headers import HeaderRules
from .visit import BadGateway, Visit

# Of the 128 connections that a sandbox can have, so that some are left for its owner's forwards.
MOST_CONNECTIONS = 96
_READY_WITHIN = 60.0
_RECHECK = 5.0  # in case the notification of a revocation is lost
_LAST_BYTES_WITHIN = 1.0


class Previews:
    def __init__(self, services: Services, notifications: Notifications) -> None:
        self._services, self._notifications = services, notifications
        self._links, self._settings = services.ledger.links, services.settings
        self._places = WeakValueDictionary[str, asyncio.Semaphore]()  # by sandbox

    async def serve(self, visit: Visit, label: str) -> None:
        services, turn, id = self._services, visit.call.turn, preview_id(label)
        await visit.admit(label)
        async with AsyncExitStack() as stack:
            revoked = stack.enter_context(self._notifications.watch([f"revoked:{id}"]))
            if not (preview := await self._links.preview(id)):
                raise visit.reject()
            record = await services.ledger.jobs.find(preview.tenant, preview.sandbox)
            if not record or record.done or record.cancel:
                raise visit.reject()
            await visit.accept(preview.tenant)
            await self._check_origin(visit, label, preview)

            spec = ConnectionSpec(port=preview.port, service=preview.service)
            guest = GuestPort(services.sandbox(preview.tenant, preview.sandbox), spec, turn)
            public = (services.addresses.wildcard(visit.origin) or visit.origin).below(label)
            rules = HeaderRules(public, preview.port, preview.keep_host)
            exchange = Exchange(visit, guest, rules, self._settings.max_upload)

            async def relay() -> None:
                await self._connect(stack, visit, preview, guest, record.location)
                async with racing(
                    turn.measure(exchange.outwards()), turn.measure(exchange.inwards())
                ) as both:
                    next(each for each in both if each.done()).result()

            guard = turn.measure(self._guard(visit, preview, revoked))
            async with racing(turn.measure(relay()), guard, _hang_up(visit)) as steps:
                next(each for each in steps if each.done()).result()

    async def _check_origin(self, visit: Visit, label: str, preview: Preview) -> None:
        """A page of one sandbox never calls another, even one that allows every origin."""
        other = self._services.addresses.label(Origin.parse(visit.headers.get("origin", "")))
        if other not in (None, label):
            caller = await self._links.preview(preview_id(other or ""))
            if not caller or caller.sandbox != preview.sandbox:
                raise Forbidden("A page of another sandbox cannot call this one.")

    async def _connect(
        self,
        stack: AsyncExitStack,
        visit: Visit,
        preview: Preview,
        guest: GuestPort,
        location: SandboxLocation | None,
    ) -> None:
        places = self._places.setdefault(preview.sandbox, asyncio.Semaphore(MOST_CONNECTIONS))
        try:
            async with asyncio.timeout(_READY_WITHIN * self._settings.deadline_scale):
                visit.call.turn.end()
                await stack.enter_async_context(places)
                stack.push_async_callback(lambda: uncancellable(visit.call.turn.measure(guest.close())))
                await guest.open(location)
        except TimeoutError:
            raise Pending("the sandbox has not started, or has no connection to spare") from None
        visit.last_active = time.monotonic()

    async def _guard(self, visit: Visit, preview: Preview, revoked: Watch) -> None:
        """Raise when the visit must end."""
        quiet = self._settings.preview_timeout
        while (valid_for := preview.expires_at.timestamp() - time.time()) > 0:
            if (patience := visit.last_active + quiet - time.monotonic()) <= 0:
                raise BadGateway(f"The application has not answered in {quiet:g} s.")
            await revoked.wait(min(valid_for, patience, _RECHECK))
            self._services.polls.check_open()
            if not await self._links.preview(preview.id):
                break
        raise visit.reject()


async def _hang_up(visit: Visit) -> None:
    await visit.connection.closed.wait()
    if visit.connection.switched.is_set():  # its closing frame is still on the way to the guest
        await asyncio.sleep(_LAST_BYTES_WITHIN)

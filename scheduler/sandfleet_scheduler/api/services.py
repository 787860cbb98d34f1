"""What every route of one server shares."""

from typing import Annotated

from fastapi import Depends, Request

from sandfleet.errors import Unavailable
from sandfleet_store.backends import Backends
from sandfleet_store.ledger.accounts.tenants import Tenant
from sandfleet_store.ledger.events import Notifications
from sandfleet_store.ledger.jobs.record import JobRecord
from sandfleet_store.ledger.scheduling.view import View

from ..relay.worker_client import WorkerClient
from ..scheduling.fleet_view import FleetView
from ..scheduling.wait_reasons import explain
from .middleware.tenant_limits import TenantLimits


class Services:
    def __init__(self, fleet: Backends, events: Notifications, *, trusted: bool) -> None:
        self.fleet, self.events, self.trusted = fleet, events, trusted
        self.settings, self.ledger, self.records = fleet.settings, fleet.ledger, fleet.records
        self.relay = WorkerClient(fleet)
        self.limits = TenantLimits(fleet.ledger.tenants)
        self._closing = False
        self._view = FleetView(fleet.ledger.backlog)

    def close(self) -> None:
        """Send waits and log streams elsewhere, so that they do not hold up the shutdown."""
        self._closing = True
        self.events.wake_all()

    def check_open(self) -> None:
        if self._closing:
            raise Unavailable("this server is stopping; ask again")

    async def tenant(self, name: str) -> Tenant:
        tenant = await self.ledger.tenants.get(name)
        assert tenant is not None  # tenants are never removed
        return tenant

    async def view(self, max_age: float = 0.0) -> View:
        """In a large fleet, what only time or a tenant's new rules have changed may be 30 seconds old."""
        return await self._view.read(max_age)

    async def why_waiting(self, record: JobRecord, max_age: float = 0.0) -> str | None:
        if record.state == "held":
            return f"{record.held}; someone else must run `sandfleet approve {record.id}`"
        if record.blocked and (cause := await self.ledger.accounts.why_blocked(record.tenant)):
            return f"waiting for space: {cause}"
        starting = record.sandbox and record.state == "running" and not record.live
        if record.state not in ("queued", "suspended") and not starting:
            return None
        place = await self.ledger.backlog.position_in_lane(record)
        return explain(record, place, await self.view(max_age), self._view.obstacle)


async def _context(request: Request) -> Services:
    context: Services = request.app.state.context
    return context


Shared = Annotated[Services, Depends(_context)]

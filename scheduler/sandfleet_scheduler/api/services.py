"""The parts of one server, and the dependencies through which routes get them."""

from typing import Annotated

from fastapi import Depends, Request

from sandfleet_store.backends import Backends
from sandfleet_store.ledger.events import Notifications

from ..admission.pipeline import Admitter
from ..relay.control import SandboxControl
from ..relay.worker_client import WorkerClient
from ..scheduling.fleet_view import FleetView
from .auth import Submitter
from .e2b_switch import E2bSwitch
from .long_polls import LongPolls
from .middleware.observe import HttpMetrics
from .middleware.tenant_limits import TenantLimits
from .visitors.addresses import VisitorAddresses


class Services:
    def __init__(self, backends: Backends, notifications: Notifications) -> None:
        self.backends, self.settings = backends, backends.settings
        self.ledger, self.records = backends.ledger, backends.records
        self.view, self.polls = FleetView(backends.ledger), LongPolls(notifications)
        self.workers = WorkerClient(backends.keys, self.settings.deadline_scale)
        self.limits = TenantLimits(backends.ledger.tenants)
        self.http_metrics = HttpMetrics()
        self.addresses = VisitorAddresses(self.settings)
        self.e2b = E2bSwitch(self.settings, self.addresses.loopback)

    def sandbox(self, tenant: str, sandbox_id: str) -> SandboxControl:
        return SandboxControl(self.backends, self.view, self.workers, self.polls.poll, tenant, sandbox_id)


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Shared = Annotated[Services, Depends(_services)]


async def _admitter(caller: Submitter, services: Shared) -> Admitter:
    tenant = await services.ledger.tenants.known(caller.tenant)
    return Admitter(services.backends, services.view, tenant, caller.name)


async def _sandbox(sandbox_id: str, caller: Submitter, services: Shared) -> SandboxControl:
    return services.sandbox(caller.tenant, sandbox_id)


Admission = Annotated[Admitter, Depends(_admitter)]
Sandbox = Annotated[SandboxControl, Depends(_sandbox)]

"""A server: the HTTP API, the scheduler and retention, in one event loop. It keeps no state of its own."""

import asyncio
import gc
from contextlib import suppress
from functools import partial

import structlog

from sandfleet.errors import Unavailable
from sandfleet_store.backends import open_backends
from sandfleet_store.ledger.accounts.tenants import DEFAULT
from sandfleet_store.ledger.accounts.tokens import Tokens
from sandfleet_store.runtime.aio import background
from sandfleet_store.runtime.host_addresses import announce_server
from sandfleet_store.runtime.http_server import UNIX, serving
from sandfleet_store.runtime.settings import Settings

from .api.app import make_app
from .api.auth import FIRST_TOKEN
from .api.middleware.client_connections import IdleConnections, RequestPacer
from .api.middleware.observe import ObserveRequests
from .api.services import Services
from .api.visitors.connection import SwitchableConnection
from .api.visitors.front import VisitorFront
from .e2b.front import E2bFront
from .e2b.ports import find_port
from .scheduling.retention import Retention
from .scheduling.scheduler import Scheduler

log = structlog.get_logger()


async def serve(settings: Settings) -> None:
    """Run until cancelled."""
    async with open_backends(settings) as backends:
        notifications = backends.ledger.job_events()
        services = Services(backends, notifications)
        e2b = E2bFront(services, api := make_app(services))
        visitors = VisitorFront(services, notifications, partial(find_port, e2b.shared))
        app = e2b.before(visitors.before(ObserveRequests(api, services.http_metrics, "api")))
        protocol = partial(SwitchableConnection, IdleConnections(), RequestPacer(), settings.client_timeout)
        tasks = [notifications.listen(), Scheduler(backends).run(), Retention(backends).run()]
        if on_network := not settings.listen.startswith(UNIX):
            tasks.append(announce_server(backends.ledger))
        # A full collection stalls the loop. So it skips what was imported, and a wave of calls causes none.
        gc.freeze()
        gc.set_threshold(5000, 5, 50)
        async with (
            background(*tasks),
            visitors.listening(protocol, e2b.before(visitors)),
            serving(app, settings.listen, settings, protocol=protocol),
        ):
            log.info("server listening", address=settings.listen, tls=bool(settings.tls_cert))
            try:
                if on_network:
                    await _hint_at_first_token(backends.ledger.tokens)
                await asyncio.Future()
            finally:
                services.polls.close()
                await services.workers.close()


async def _hint_at_first_token(tokens: Tokens) -> None:
    with suppress(Unavailable):
        if not any("admin" in token.roles for token in await tokens.of(DEFAULT)):
            log.warning(f"every request needs a token, and the fleet has no admin token; {FIRST_TOKEN}")

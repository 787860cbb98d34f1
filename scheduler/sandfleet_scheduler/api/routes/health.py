"""For load balancers and Prometheus. These routes need no token."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from ...metrics import FleetMetrics
from ..middleware.problems import hiding_redis_address
from ..services import Shared

router = APIRouter(tags=["health"], default_response_class=PlainTextResponse)


@router.get("/healthz")
async def health() -> str:
    """The process is alive. An outage of Redis is no reason to restart it."""
    return "ok\n"


@router.get("/readyz")
async def ready(services: Shared) -> str:
    """The server can take jobs."""
    services.polls.check_open()
    with hiding_redis_address():
        await services.ledger.connection.check_format()
    return "ok\n"


@router.get("/metrics")
async def metrics(services: Shared) -> Response:
    """The whole fleet's metrics, which all servers report alike, and those of this server's requests."""
    backlog, webhooks = services.ledger.backlog, services.ledger.webhooks
    with hiding_redis_address():
        view, sandboxes = await backlog.view(), await services.ledger.sandboxes.count_by_state()
        counts, oldest, pending = await backlog.counts(), await backlog.oldest(), await webhooks.count()
    fleet = generate_latest(FleetMetrics(view, counts, oldest, pending, sandboxes))
    return Response(
        fleet + generate_latest(services.http_metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4
    )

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
    """The whole fleet's metrics. Every server reports the same."""
    backlog, webhooks = services.ledger.backlog, services.ledger.webhooks
    with hiding_redis_address():
        view = await backlog.view()
        found = FleetMetrics(view, await backlog.counts(), await backlog.oldest(), await webhooks.count())
    return Response(generate_latest(found), media_type=CONTENT_TYPE_PLAIN_0_0_4)

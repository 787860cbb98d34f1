"""For load balancers and Prometheus. These routes need no token."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from sandfleet.errors import Unavailable

from ...metrics import FleetMetrics
from ..services import Shared

router = APIRouter(tags=["health"], default_response_class=PlainTextResponse)


@router.get("/healthz")
async def health() -> str:
    """The process is alive. An outage of Redis is no reason to restart it."""
    return "ok\n"


@router.get("/readyz")
async def ready(context: Shared) -> str:
    """The server can take jobs."""
    context.check_open()
    try:
        await context.ledger.connection.check_format()
    except Unavailable:
        raise Unavailable("Redis is unreachable") from None  # its address is not for strangers
    return "ok\n"


@router.get("/metrics")
async def metrics(context: Shared) -> Response:
    """The whole fleet's metrics. Every server reports the same."""
    backlog = context.ledger.backlog
    try:
        view = await backlog.view()
        found = FleetMetrics(
            view, await backlog.counts(), await backlog.oldest(), await context.ledger.webhooks.count()
        )
    except Unavailable:
        raise Unavailable("Redis is unreachable") from None
    return Response(generate_latest(found), media_type=CONTENT_TYPE_PLAIN_0_0_4)

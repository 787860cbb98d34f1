"""A worker's routes for its supervisor and for Prometheus. They change nothing, and name no job."""

from collections.abc import Callable, Mapping

from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Gauge,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

Problem = Callable[[], str | None]


def health_app(
    unhealthy: Problem,
    unready: Problem,
    gauges: Mapping[str, tuple[str, Callable[[], float]]],
    *others: CollectorRegistry,
) -> Starlette:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    for name, (about, read) in gauges.items():
        Gauge(f"sandfleet_worker_{name}", about, registry=registry).set_function(read)

    def probe(path: str, problem: Problem) -> Route:
        async def answer(request: Request) -> Response:
            found = problem()
            return PlainTextResponse(f"{found or 'ok'}\n", 503 if found else 200)

        return Route(path, answer)

    async def metrics(request: Request) -> Response:
        return Response(
            b"".join(map(generate_latest, (registry, *others))), media_type=CONTENT_TYPE_PLAIN_0_0_4
        )

    return Starlette(
        routes=[probe("/healthz", unhealthy), probe("/readyz", unready), Route("/metrics", metrics)]
    )

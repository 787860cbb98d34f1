"""Put the routes together, and describe them."""

from functools import cache

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from sandfleet import __version__

from ..dashboard import files
from .middleware import problems
from .middleware.body_limit import LimitBody
from .middleware.observe import NO_TELEMETRY
from .middleware.request_limit import LimitRequests
from .openapi import INTRODUCTION, complete
from .routes import (
    aliases,
    approvals,
    audit,
    batches,
    drafts,
    e2b,
    health,
    secrets,
    snapshots,
    templates,
    tenants,
    uploads,
    usage,
    volumes,
    workers,
)
from .routes.jobs import history, links, output, tether
from .routes.jobs import lifecycle as jobs
from .routes.sandboxes import code, previews, traffic
from .routes.sandboxes import files as sandbox_files
from .routes.sandboxes import lifecycle as sandboxes
from .services import Services


def make_app(services: Services) -> FastAPI:
    app = FastAPI(
        title="Sandfleet",
        version=__version__,
        summary="A job queue in which every job gets its own microVM",
        description=INTRODUCTION,
        docs_url=None,  # these pages would load scripts from the internet
        redoc_url=None,
        redirect_slashes=False,
        telemetry=NO_TELEMETRY,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={RequestValidationError: problems.invalid, HTTPException: problems.refused},
    )
    app.state.services = services
    for resource in (
        *(jobs, tether, batches, output, uploads, drafts, sandboxes, traffic, snapshots, volumes),
        code,
        *(templates, aliases, secrets, approvals, audit, workers, tenants, history),
        *(previews, links, e2b, usage),
    ):
        app.include_router(resource.router, prefix="/v1")
    app.include_router(sandbox_files.router, prefix="/v1")
    app.include_router(health.router)
    app.include_router(files.router)
    app.add_middleware(LimitBody, settings=services.settings)
    app.add_middleware(LimitRequests, services.limits, services.ledger.tokens, services.settings)
    app.add_middleware(problems.AnswerErrors)
    generate = app.openapi
    app.openapi = cache(lambda: complete(generate()))  # type: ignore[method-assign]
    return app

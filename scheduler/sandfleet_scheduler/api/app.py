"""Put the routes together, and describe them."""

from functools import cache

from fastapi import Depends, FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from sandfleet import __version__

from ..dashboard import files
from .middleware import problems
from .middleware.body_limit import LimitBody
from .middleware.large_json import validate_items
from .middleware.request_limit import LimitRequests
from .openapi import INTRODUCTION, complete
from .routes import (
    approvals,
    audit,
    batches,
    health,
    secrets,
    snapshots,
    templates,
    tenants,
    uploads,
    workers,
)
from .routes.jobs import artifacts, history, lifecycle, logs, removal, submit, tether
from .routes.sandboxes import lifecycle as sandboxes
from .routes.sandboxes import traffic
from .services import Services


def make_app(context: Services) -> FastAPI:
    app = FastAPI(
        title="Sandfleet",
        version=__version__,
        summary="A job queue in which every job gets its own microVM",
        description=INTRODUCTION,
        docs_url=None,  # these pages would load scripts from the internet
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={RequestValidationError: problems.invalid, HTTPException: problems.refused},
    )
    app.state.context = context
    for part in (
        *(submit, lifecycle, tether, batches, logs, artifacts, uploads, sandboxes, traffic, snapshots),
        *(templates, secrets, approvals, audit, workers, tenants, history, removal),
    ):
        app.include_router(
            part.router, prefix="/v1", dependencies=[Depends(validate_items)] * (part is batches)
        )
    app.include_router(health.router)
    app.include_router(files.router)
    app.add_middleware(LimitBody, settings=context.settings)
    app.add_middleware(LimitRequests, context=context)
    app.add_middleware(problems.AnswerErrors)
    generate = app.openapi
    app.openapi = cache(lambda: complete(generate()))  # type: ignore[method-assign]
    return app

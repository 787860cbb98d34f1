"""Free a tenant's space before retention does."""

from collections import Counter
from contextlib import suppress
from typing import Annotated

from pydantic import Field

from ..errors import NotFound
from ..transport.session import ApiSession, route_of
from .results import ResponseModel
from .validation import Duration, RequestModel


class Prune(RequestModel):
    older_than: Annotated[Duration, Field(le=36500 * 86400)] = Field(
        description="Remove what ended, or was last used, at least this long ago"
    )


class Pruned(ResponseModel):
    """How many of each were removed."""

    jobs: int = Field(0, description="Ended jobs with their logs and artifacts, and destroyed sandboxes")
    uploads: int = 0
    batches: int = 0
    steps: int = Field(0, description="Cached steps of builds")
    more: bool = Field(False, description="The request ran out of time; repeat it for the rest")


async def remove_job(session: ApiSession, job_id: str) -> None:
    route = route_of("job", "jobs", job_id)
    await session.call("GET", route)
    with suppress(NotFound):  # an earlier try has removed it, and its answer was lost
        await session.call("DELETE", route)


async def prune(session: ApiSession, older_than: float | str) -> Pruned:
    body, removed = Prune.parse({"older_than": older_than}).model_dump(), Counter[str]()
    while True:
        step = Pruned.model_validate(await session.call("POST", "/v1/prune", body=body))
        removed.update(step.model_dump(exclude={"more"}))
        if not step.more:
            return Pruned.model_validate(removed)

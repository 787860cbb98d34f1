"""Cancel a job whose client has gone without a word, as after SIGKILL."""

import secrets
import time
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from sandfleet.errors import RateLimited
from sandfleet.models.results import ResponseModel

from ...auth import Submitter
from ...middleware.calls import ClientGone, current
from ...services import Shared

router = APIRouter(tags=["jobs"])

_TIME_TO_RETRY = 30.0


class Tethered(ResponseModel):
    done: bool = Field(description="The job has ended, so there is no need to ask again")


@router.post("/jobs/{job_id}/tether")
async def tether_job(
    job_id: str,
    caller: Submitter,
    context: Shared,
    grace: Annotated[float, Query(ge=1, le=86400, description="Seconds in which to ask again")],
    wait: Annotated[float, Query(ge=0, le=300, description="Seconds to keep this request open")] = 0,
) -> Tethered:
    """The job is cancelled `grace` after this request ends or its connection closes, unless another follows.

    A server that stops or fails meanwhile starts no countdown, so an outage of the fleet cancels nothing.
    One that is refused for the tenant's `max_waiting` holds the job for 30 seconds beyond `grace`.
    """
    if (await context.records.get(caller.tenant, job_id)).done:
        return Tethered(done=True)
    holder, deadline = secrets.token_hex(8), time.monotonic() + wait
    with context.events.watch([f"end:{job_id}"]) as watch, suppress(ClientGone):
        live = await context.ledger.jobs.tether(job_id, holder)
        while live and (left := deadline - time.monotonic()) > 0:
            try:
                await current.get().wait(watch, left)
            except RateLimited:
                await context.ledger.jobs.tether(job_id, holder, grace + _TIME_TO_RETRY)
                raise
            context.check_open()
            live = not (await context.records.get(caller.tenant, job_id)).done
    return Tethered(done=not await context.ledger.jobs.tether(job_id, holder, grace))

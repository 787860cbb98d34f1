"""Cancel a job whose client has gone without cancelling it, as after SIGKILL."""

import secrets
from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from sandfleet.errors import RateLimited
from sandfleet.models.results import ResponseModel

from ...auth import Submitter
from ...middleware.calls import ClientGone
from ...services import Shared

router = APIRouter(tags=["jobs"])

_TIME_TO_RETRY = 30.0


class Tethered(ResponseModel):
    done: bool = Field(description="The job has ended, so there is no need to ask again")


@router.post("/jobs/{job_id}/tether")
async def tether_job(
    job_id: str,
    caller: Submitter,
    services: Shared,
    grace: Annotated[float, Query(ge=1, le=86400, description="Seconds in which to ask again")],
    wait: Annotated[float, Query(ge=0, le=300, description="Seconds to keep this request open")] = 0,
) -> Tethered:
    """The job is cancelled `grace` after this request ends or its connection closes, unless another follows.

    A server that stops or fails meanwhile starts no countdown, so an outage of the fleet cancels nothing.
    One that is refused for the tenant's `max_waiting` holds the job for 30 seconds beyond `grace`.
    """
    if (await services.records.get(caller.tenant, job_id)).done:
        return Tethered(done=True)
    jobs, holder = services.ledger.jobs, secrets.token_hex(8)
    async with aclosing(services.polls.poll([f"end:{job_id}"], wait)) as changes:
        await anext(changes)
        try:
            if await jobs.tether(job_id, holder):
                async for _ in changes:
                    services.polls.check_open()
                    if (await services.records.get(caller.tenant, job_id)).done:
                        break
        except ClientGone:
            pass
        except RateLimited:
            await jobs.tether(job_id, holder, grace + _TIME_TO_RETRY)
            raise
    return Tethered(done=not await jobs.tether(job_id, holder, grace))

"""Upload what a job or a build reads, unless the server has it already."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from ..errors import NotFound
from ..models.spec import UPLOAD, JobSpec
from ..transport.session import ApiSession
from . import inputs, packing
from .packing import LocalInput
from .shared_inputs import SharedInputs


async def upload_inputs(
    session: ApiSession, fields: Mapping[str, Any], shared: SharedInputs | None
) -> JobSpec:
    job, uploads = inputs.draft(fields, shared.folders if shared else None)
    for local in uploads:
        local.entry["source"] = await (
            _upload_once(session, local, shared) if shared else upload(session, local)
        )
    return JobSpec.parse(job)


async def _upload_once(session: ApiSession, local: LocalInput, shared: SharedInputs) -> str:
    if not (key := await session.transport.blocking(partial(shared.key, local))):
        return await upload(session, local)
    if not (source := shared.recall(key)):
        shared.remember(key, source := await upload(session, local))
    return source


async def upload(session: ApiSession, local: LocalInput) -> str:
    """Return the `source` by which a request names it."""
    limit = await session.upload_limit()
    with ExitStack() as stack:
        packed = await session.transport.blocking(partial(packing.pack, local, limit, stack))
        route = f"/v1/uploads/{packed.sha256}"
        try:
            await session.call("GET", route)
        except NotFound:
            await session.call("PUT", route, file=packed.file, headers={"content-length": str(packed.size)})
    return UPLOAD + packed.sha256

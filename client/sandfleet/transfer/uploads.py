"""Upload what a job, a sandbox or a build reads, unless the server has it already."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import NotFound
from ..models.spec.inputs import UPLOAD
from ..transport.session import ApiSession
from . import inputs, packing, untrusted
from .packing import LocalInput
from .shared_inputs import SharedInputs
from .untrusted import Spec


async def with_uploads(
    session: ApiSession, kind: type[Spec], fields: Mapping[str, Any], shared: SharedInputs | None = None
) -> Spec:
    """A job or a sandbox, once the server has all its local inputs."""
    origin, folders = session.untrusted, shared.folders if shared else inputs.FolderOptions()
    job, uploads = inputs.draft(
        fields, untrusted.checking_checkouts(origin, folders) if origin else folders, kind
    )
    for local in uploads:
        if origin and isinstance(local.content, Path):
            untrusted.check_source(origin, local.content)
        local.entry["source"] = await (
            _upload_once(session, local, shared) if shared else upload(session, local)
        )
    spec = kind.parse(job)
    return untrusted.confine(origin, spec) if origin else spec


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

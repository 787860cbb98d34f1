"""What `Client` and `AsyncClient` do, written once. See `_transport` for how it runs both ways."""

import base64
import hashlib
import json
import math
import os
import secrets
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import ExitStack, aclosing
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from .errors import InvalidRequest, NotFound, Unavailable, Undelivered, WaitTimeout
from .models.results import Artifact, JobStatus, LogChunk, Result, missing_artifacts
from .models.spec import UPLOAD, JobSpec
from .transfer import inputs, packing
from .transfer.download_folder import DownloadFolder
from .transfer.shared_inputs import SharedInputs
from .transport.session import ApiSession, Retries, route_of, tracing

LONG_POLL = 25.0
# The server remembers a request id for 15 minutes, and a later retry could double the job.
_SUBMIT_WINDOW = 600.0


def _route(job_id: str, tail: str = "") -> str:
    return route_of("job", "jobs", job_id) + tail


class Core:
    def __init__(self, session: ApiSession) -> None:
        self.session = session

    async def submit(self, fields: Mapping[str, Any], traceparent: str | None = None) -> str:
        return await self.enqueue(await self.prepare(fields), traceparent)

    async def prepare(self, fields: Mapping[str, Any], shared: SharedInputs | None = None) -> JobSpec:
        """Check a job and upload what it reads. Nothing runs yet."""
        if not isinstance(fields, Mapping):
            raise InvalidRequest(f"a job is a mapping of fields, not {type(fields).__name__}")
        job, uploads = inputs.draft(fields, shared.folders if shared else None)
        for local in uploads:
            sha256 = await (self._upload_once(local, shared) if shared else self._upload(local))
            local.entry["source"] = UPLOAD + sha256
        return JobSpec.parse(job)

    async def _upload_once(self, local: packing.LocalInput, shared: SharedInputs) -> str:
        if not (key := await self.session.transport.blocking(partial(shared.key, local))):
            return await self._upload(local)
        if not (sha256 := shared.recall(key)):
            shared.remember(key, sha256 := await self._upload(local))
        return sha256

    async def enqueue(self, spec: JobSpec, traceparent: str | None = None) -> str:
        return await self.post_once("/v1/jobs", spec.model_dump(mode="json", exclude_unset=True), traceparent)

    async def post_once(self, route: str, body: dict[str, Any], traceparent: str | None = None) -> str:
        headers = {"sandfleet-request-id": secrets.token_hex(16), **tracing(traceparent)}
        deadline = time.monotonic() + _SUBMIT_WINDOW
        accepted = await self.session.call("POST", route, body=body, headers=headers, deadline=deadline)
        return str(accepted["id"])

    async def upload(self, name: str, file: Path) -> str:
        return UPLOAD + await self._upload(packing.LocalInput(name, file, {}))

    async def _upload(self, local: packing.LocalInput) -> str:
        limit = await self.session.upload_limit()
        with ExitStack() as stack:
            packed = await self.session.transport.blocking(partial(packing.pack, local, limit, stack))
            route = f"/v1/uploads/{packed.sha256}"
            try:
                await self.session.call("GET", route)
            except NotFound:
                length = {"content-length": str(packed.size)}
                await self.session.call("PUT", route, file=packed.file, headers=length)
        return packed.sha256

    async def status(self, job_id: str) -> JobStatus:
        return JobStatus.model_validate(await self.session.call("GET", _route(job_id)))

    async def cancel(self, job_id: str) -> JobStatus:
        return JobStatus.model_validate(await self.session.call("POST", _route(job_id, "/cancel")))

    async def end(self, job_id: str, timeout: float | None) -> JobStatus:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            wait = round(min(max(deadline - time.monotonic(), 0), LONG_POLL), 3)
            found = await self.session.call("GET", _route(job_id), params={"wait": wait}, deadline=deadline)
            status = JobStatus.model_validate(found)
            if status.done:
                return status
            if time.monotonic() >= deadline:
                why = f" ({status.waiting})" if status.waiting else ""
                raise WaitTimeout(f"job {job_id} is still {status.state} after {timeout:g} s{why}")

    async def wait(self, job_id: str, timeout: float | None) -> Result:
        return await self.result(await self.end(job_id, timeout))

    async def result(self, status: JobStatus) -> Result:
        stdout = await self._whole(status, "stdout", status.stdout, status.stdout_size)
        stderr = await self._whole(status, "stderr", status.stderr, status.stderr_size)
        return Result.model_validate({**dict(status), "stdout": stdout, "stderr": stderr})

    async def _whole(self, status: JobStatus, stream: str, tail: str, size: int | None) -> bytes:
        if "\ufffd" not in tail and len(tail.encode()) == size:
            return tail.encode()
        params = {"stream": stream, "attempt": status.attempts}
        return b"".join([chunk async for chunk in self._resumable(_route(status.id, "/logs"), params)])

    async def _resumable(self, route: str, params: Mapping[str, Any]) -> AsyncGenerator[bytes, None]:
        offset, retries = 0, Retries(self.session)
        while True:
            try:
                body = self.session.stream("GET", route, params={**params, "offset": offset})
                async with aclosing(body):
                    async for chunk in body:
                        offset += len(chunk)
                        retries.reset()
                        yield chunk
                return
            except Unavailable as error:
                await retries.after(error)

    async def logs(
        self, job_id: str, *, follow: bool, attempt: int | None, notices: bool, cursor: str | None = None
    ) -> AsyncGenerator[LogChunk, None]:
        retries = Retries(self.session)
        while True:
            params = {"follow": follow, "attempt": attempt, "cursor": cursor}
            try:
                async with aclosing(self.session.lines(_route(job_id, "/logs"), params)) as lines:
                    async for line in lines:
                        event = json.loads(line)
                        cursor = event["cursor"]
                        retries.reset()
                        if event["stream"] == "end":
                            return
                        if event["stream"] in ("stdout", "stderr") or (
                            notices and event["stream"] == "notice"
                        ):
                            yield LogChunk(event["stream"], base64.b64decode(event["data"]), event["attempt"])
                raise Unavailable(f"the log stream of job {job_id} broke off")
            except Unavailable as error:
                await retries.after(error)

    async def download(
        self, job_id: str, folder: str | os.PathLike[str], *, outside_links: bool = False
    ) -> list[Path]:
        status, target = await self.status(job_id), DownloadFolder(Path(folder), outside_links=outside_links)
        if not status.done:
            raise InvalidRequest(f"job {job_id} is still {status.state}; wait for it before you download")
        for artifact in status.artifacts:
            if artifact.kind == "file":
                with target.noting_refusals():
                    await self._download_file(job_id, target, artifact)
            elif artifact.kind == "link":
                target.add_link(artifact)
            else:
                target.add_folder(artifact)
        missing = missing_artifacts(status)
        if not (missing or status.artifacts) and status.exit_code is None and status.state != "timed_out":
            missing = [f"job {job_id} ended as {status.state} before any artifacts were collected"]
        paths = [artifact.path for artifact in status.artifacts]
        return await self.session.transport.blocking(partial(target.finish, paths, missing))

    async def _download_file(self, job_id: str, target: DownloadFolder, artifact: Artifact) -> None:
        digest = hashlib.sha256()
        route = _route(job_id, f"/artifacts/{quote(artifact.path)}")
        with target.new_file(artifact) as file:
            async with aclosing(self._resumable(route, {"sha256": artifact.sha256})) as body:
                async for chunk in body:
                    digest.update(chunk)
                    await self.session.transport.blocking(partial(file.write, chunk))
            if digest.hexdigest() != artifact.sha256:
                raise Undelivered(f"the artifact {artifact.path!r} of job {job_id} is damaged in the store")

    async def jobs(
        self, state: str | None, labels: Mapping[str, str] | None, limit: int | None, batch: str | None = None
    ) -> AsyncGenerator[JobStatus, None]:
        params = {"state": state, "label": [f"{name}={value}" for name, value in (labels or {}).items()]}
        async for found in self.session.pages("jobs", {**params, "batch": batch}, limit):
            yield JobStatus.model_validate(found)

"""Handles on jobs."""

import base64
import hashlib
import json
import os
import time
from collections.abc import AsyncGenerator, Generator, Mapping
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from . import models
from .errors import InvalidRequest, NotFound, Unavailable, Undelivered, WaitTimeout
from .models.results import Artifact, GradeStatus, JobStatus, LogChunk, Result, missing_artifacts
from .transfer.download_folder import DownloadFolder
from .transfer.untrusted import check_target
from .transport.connections import iter_sync, run_sync
from .transport.session import LONG_POLL, ApiSession, Retries, deadline_after, route_of


class AsyncJob:
    """`Job` for asyncio."""

    def __init__(self, session: ApiSession, id: str) -> None:
        self._session = session
        self.id = id

    def __repr__(self) -> str:
        return f"AsyncJob({self.id!r})"

    def _route(self, tail: str = "") -> str:
        return route_of("job", "jobs", self.id) + tail

    async def _request(self, method: str, tail: str = "", **request: Any) -> JobStatus:
        return await self._session.fetch(JobStatus, method, self._route(tail), **request)

    async def status(self) -> JobStatus:
        """The job as it is now."""
        return await self._request("GET")

    async def wait(self, timeout: float | None = None) -> Result:
        """Wait for the end. A failed command is a result; only `timeout` raises, and the job goes on."""
        return await self._result(await self.wait_status(timeout))

    async def wait_status(self, timeout: float | None = None) -> JobStatus:
        """Like `wait`, but fetch only the end of the output."""
        deadline = deadline_after(timeout)
        while True:
            wait = round(min(max(deadline - time.monotonic(), 0), LONG_POLL), 3)
            status = await self._request("GET", params={"wait": wait}, deadline=deadline)
            if status.done:
                return status
            if time.monotonic() >= deadline:
                raise still_waiting(status, timeout or 0)

    async def tether(self, grace: float) -> None:
        """Wait for the end, and have the job cancelled if this call goes away for `grace` seconds."""
        params = {"grace": grace, "wait": LONG_POLL}
        while not (await self._session.call("POST", self._route("/tether"), params=params))["done"]:
            pass

    async def cancel(self) -> JobStatus:
        """Ask for the job to stop, without waiting. A job that has ended stays as it is."""
        return await self._request("POST", "/cancel")

    async def remove(self) -> None:
        """Delete an ended job with its logs and artifacts, to free space."""
        await self._session.call("GET", self._route())
        with suppress(NotFound):  # an earlier try has removed it, and its answer was lost
            await self._session.call("DELETE", self._route())

    async def logs(
        self,
        follow: bool = False,
        *,
        attempt: int | None = None,
        notices: bool = False,
        all_attempts: bool = False,
    ) -> AsyncGenerator[LogChunk, None]:
        """The output so far of one attempt, by default the latest. `follow` goes on until the job ends."""
        retries, cursor = Retries(self._session), _log_start(follow, attempt, all_attempts)
        wanted = ("stdout", "stderr", "notice") if notices else ("stdout", "stderr")
        while True:
            params = {"follow": follow, "attempt": attempt, "cursor": cursor}
            try:
                async with aclosing(self._session.lines(self._route("/logs"), params)) as lines:
                    async for line in lines:
                        event = json.loads(line)
                        cursor = event["cursor"]
                        retries.reset()
                        if event["stream"] == "end":
                            return
                        if event["stream"] in wanted:
                            yield LogChunk(event["stream"], base64.b64decode(event["data"]), event["attempt"])
                raise Unavailable(f"the log stream of job {self.id} broke off")
            except Unavailable as error:
                await retries.after(error)

    async def download(self, folder: str | os.PathLike[str], *, outside_links: bool = False) -> list[Path]:
        """Write the artifacts of an ended job into `folder`. If one is missing, it raises `Undelivered`."""
        if self._session.untrusted:
            check_target(self._session.untrusted, Path(folder))
        status, target = await self.status(), DownloadFolder(Path(folder), outside_links=outside_links)
        if not status.done:
            raise InvalidRequest(f"job {self.id} is still {status.state}; wait for it before you download")
        for artifact in status.artifacts:
            if artifact.kind == "file":
                with target.noting_refusals():
                    await self._download_file(target, artifact)
            elif artifact.kind == "link":
                target.add_link(artifact)
            else:
                target.add_folder(artifact)
        missing = missing_artifacts(status)
        if not (missing or status.artifacts) and status.exit_code is None and status.state != "timed_out":
            missing = [f"job {self.id} ended as {status.state} before any artifacts were collected"]
        paths = [artifact.path for artifact in status.artifacts]
        return await self._session.transport.blocking(partial(target.finish, paths, missing))

    async def artifact_url(self, path: str, *, expires: float | str = "1h") -> str:
        """A signed address at which anyone who has it gets one artifact, once no rule holds that."""
        body = models.links.ArtifactLinkRequest.parse({"path": path, "expires": expires}).request_body()
        return str((await self._session.call("POST", self._route("/links"), body=body))["url"])

    async def _download_file(self, target: DownloadFolder, artifact: Artifact) -> None:
        digest, tail = hashlib.sha256(), f"/artifacts/{quote(artifact.path)}"
        with target.new_file(artifact) as file:
            async with aclosing(
                resumable(self._session, self._route(tail), {"sha256": artifact.sha256})
            ) as body:
                async for chunk in body:
                    digest.update(chunk)
                    await self._session.transport.blocking(partial(file.write, chunk))
            if digest.hexdigest() != artifact.sha256:
                raise Undelivered(f"the artifact {artifact.path!r} of job {self.id} is damaged in the store")

    async def _result(self, status: JobStatus) -> Result:
        grade = status.grade and await AsyncJob(self._session, status.grade.id)._with_output(status.grade)
        return Result.model_validate(await self._with_output(status) | {"grade": grade})

    async def _with_output(self, status: JobStatus | GradeStatus) -> dict[str, Any]:
        stdout = await self._whole_stream("stdout", status.attempts, status.stdout, status.stdout_size)
        stderr = await self._whole_stream("stderr", status.attempts, status.stderr, status.stderr_size)
        return {**dict(status), "stdout": stdout, "stderr": stderr}

    async def _whole_stream(self, stream: str, attempt: int, tail: str, size: int | None) -> bytes:
        if "\ufffd" not in tail and len(tail.encode()) == size:
            return tail.encode()
        return b"".join(
            [
                part
                async for part in resumable(
                    self._session, self._route("/logs"), {"stream": stream, "attempt": attempt}
                )
            ]
        )


async def resumable(
    session: ApiSession, route: str, params: Mapping[str, Any]
) -> AsyncGenerator[bytes, None]:
    """A download that goes on from its `offset` after an outage."""
    offset, retries = 0, Retries(session)
    while True:
        try:
            body = session.stream("GET", route, params={**params, "offset": offset})
            async with aclosing(body):
                async for chunk in body:
                    offset += len(chunk)
                    retries.reset()
                    yield chunk
            return
        except Unavailable as error:
            await retries.after(error)


def still_waiting(status: JobStatus, timeout: float) -> WaitTimeout:
    why = f" ({status.waiting})" if status.waiting else ""
    return WaitTimeout(f"job {status.id} is still {status.state} after {timeout:g} s{why}")


def _log_start(follow: bool, attempt: int | None, all_attempts: bool) -> str | None:
    if all_attempts and (attempt or not follow):
        raise InvalidRequest("`all_attempts` needs `follow`, and no `attempt`")
    return "1:0" if all_attempts else None


class Job:
    """A handle on a job. It holds only the id, so any client of the same tenant can make one."""

    def __init__(self, job: AsyncJob) -> None:
        self._async = job
        self.id = job.id

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    def status(self) -> JobStatus:
        """The job as it is now."""
        return run_sync(self._async.status())

    def wait(self, timeout: float | None = None) -> Result:
        """Wait for the end. A failed command is a result; only `timeout` raises, and the job goes on.

        The result's `undelivered` names output that was cut, missing artifacts and a VM that was not kept.
        """
        return run_sync(self._async.wait(timeout))

    def wait_status(self, timeout: float | None = None) -> JobStatus:
        """Like `wait`, but fetch only the end of the output."""
        return run_sync(self._async.wait_status(timeout))

    def tether(self, grace: float) -> None:
        """Wait for the end, and have the job cancelled if this call goes away for `grace` seconds."""
        run_sync(self._async.tether(grace))

    def cancel(self) -> JobStatus:
        """Ask for the job to stop, without waiting. A job that has ended stays as it is."""
        return run_sync(self._async.cancel())

    def remove(self) -> None:
        """Delete an ended job with its logs and artifacts, to free space."""
        run_sync(self._async.remove())

    def logs(
        self,
        follow: bool = False,
        *,
        attempt: int | None = None,
        notices: bool = False,
        all_attempts: bool = False,
    ) -> Generator[LogChunk, None, None]:
        """The output so far of one attempt, by default the latest. `follow` goes on until the job ends.

        `notices` adds the fleet's own lines. With `all_attempts`, `follow` starts at the first attempt.
        """
        return iter_sync(
            self._async.logs(follow, attempt=attempt, notices=notices, all_attempts=all_attempts)
        )

    def download(self, folder: str | os.PathLike[str], *, outside_links: bool = False) -> list[Path]:
        """Write the artifacts of an ended job into `folder`, and return their paths.

        If one is missing, it writes the rest and raises `Undelivered`. A link that leads out of `folder`
        is logged and not made, unless you ask for `outside_links`.
        """
        return run_sync(self._async.download(folder, outside_links=outside_links))

    def artifact_url(self, path: str, *, expires: float | str = "1h") -> str:
        """A signed address at which anyone who has it gets one artifact, once no rule holds that."""
        return run_sync(self._async.artifact_url(path, expires=expires))

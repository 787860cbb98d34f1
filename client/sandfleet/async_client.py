"""The asyncio client, which holds the logic of both. `Client` has the longer docstrings."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, Unpack

import httpx

import sandfleet

from . import models
from .admin import AsyncAdminCalls
from .batches import AsyncBatchCalls
from .errors import InvalidRequest, NotFound, WaitTimeout
from .governance import AsyncGovernanceCalls
from .jobs import AsyncJob, still_waiting
from .keywords import JobOptions, SandboxOptions
from .models.results import CancelledPage, Export, JobStatus, Result, State
from .models.spec.job import JobSpec
from .staging import AsyncStagingCalls
from .templates import AsyncTemplateCalls
from .transfer.shared_inputs import SharedInputs
from .transfer.uploads import with_uploads
from .transport.connections import AsyncTransport, MakeTransport
from .transport.session import ApiSession, deadline_after, route_of
from .usage import AsyncUsageCalls
from .volumes import AsyncVolumeCalls

_IDS_AT_ONCE = 1000


def _filters(state: str | None, labels: Mapping[str, str] | None) -> dict[str, Any]:
    return {"state": state, "label": [f"{name}={value}" for name, value in (labels or {}).items()]}


class AsyncClient(
    AsyncBatchCalls,
    AsyncTemplateCalls,
    AsyncStagingCalls,
    AsyncVolumeCalls,
    AsyncGovernanceCalls,
    AsyncAdminCalls,
    AsyncUsageCalls,
):
    """`Client` for asyncio: await its calls, and read `map`, `jobs` and `logs` with `async for`.

    With a `transport`, all its requests go through that and not over connections of its own.
    """

    _transport: MakeTransport = AsyncTransport

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        ca_file: str | Path | None = None,
        patience: float = 120.0,
        untrusted: str | None = None,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        make_transport = partial(AsyncTransport, over=transport) if transport else self._transport
        self._session = ApiSession(make_transport, url, token, ca_file, patience, untrusted)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections. Jobs go on."""
        await self._session.transport.close()

    async def ping(self) -> None:
        """Return once the server answers and accepts the token. This starts the embedded fleet."""
        await self._session.ping()

    async def send_request(self, method: str, target: str, body: bytes = b"") -> httpx.Response:
        """Send one raw request with this client's token, as a proxy would. Read and close the response."""
        return await self._session.send_once(method, target, body)

    async def submit(
        self, command: str | Sequence[str], *, traceparent: str | None = None, **fields: Unpack[JobOptions]
    ) -> AsyncJob:
        """Upload the job's local inputs and queue it. The keywords are the fields of a job."""
        return await self.enqueue(await self.prepare({"command": command, **fields}), traceparent=traceparent)

    async def run(
        self, command: str | Sequence[str], *, traceparent: str | None = None, **fields: Unpack[JobOptions]
    ) -> Result:
        """Submit a job and wait for it. A failed command is a result, not an exception."""
        return await (await self.submit(command, traceparent=traceparent, **fields)).wait()

    async def prepare(self, job: Mapping[str, Any], *, shared: SharedInputs | None = None) -> JobSpec:
        """The first half of `submit`: check a job's fields and upload its inputs. Nothing runs yet."""
        return await with_uploads(self._session, JobSpec, job, shared)

    async def enqueue(self, spec: JobSpec, *, traceparent: str | None = None) -> AsyncJob:
        """The second half of `submit`: queue a job that `prepare` returned."""
        return self.job(await self._session.submit("/v1/jobs", spec, traceparent))

    def map(
        self,
        jobs: Iterable[Mapping[str, Any]],
        *,
        ordered: bool = True,
        window: int = 256,
        repeat: int = 1,
        name: str | None = None,
        concurrency: int | None = None,
        max_errors: int | None = None,
    ) -> AsyncGenerator[Result, None]:
        """Run the jobs as one batch and yield their results. Close it with `contextlib.aclosing`."""
        from .batch_map import map_jobs

        batch = {"name": name, "concurrency": concurrency, "max_errors": max_errors}
        return map_jobs(self, jobs, batch, ordered=ordered, window=window, repeat=repeat)

    def job(self, id: str) -> AsyncJob:
        """A handle on an existing job. This makes no request."""
        return AsyncJob(self._session, id)

    def jobs(
        self,
        *,
        state: Literal[State, "waiting"] | None = None,
        labels: Mapping[str, str] | None = None,
        limit: int | None = None,
        batch: str | None = None,
        search: str | None = None,
        export: Export | None = None,
    ) -> AsyncGenerator[JobStatus, None]:
        """The tenant's recent jobs, newest first, without their output and artifacts.

        `search` is a part of an id, a name or a label, or `NAME=VALUE`. `export="held"` finds held artifacts.
        """
        return self._session.pages(
            "jobs", JobStatus, limit, **_filters(state, labels), batch=batch, search=search, export=export
        )

    async def wait_all(self, ids: Iterable[str], timeout: float | None = None) -> dict[str, JobStatus]:
        """The final status of each job, by id and in the order given. After `timeout` it raises."""
        if isinstance(ids, str):
            raise InvalidRequest("ids: must be a list of ids, not one text")
        wanted, deadline = list(dict.fromkeys(ids)), deadline_after(timeout)
        ended: dict[str, JobStatus] = {}
        for id in wanted:
            if not route_of("job", "jobs", id).startswith("/v1/jobs/job_"):
                raise NotFound(f"no job has the id {id!r}")
        for start in range(0, len(wanted), _IDS_AT_ONCE):  # this also finds a wrong id before any wait
            ended |= await self.wait_any(wanted[start : start + _IDS_AT_ONCE], 0)
        for job in (self.job(id) for id in wanted if id not in ended):
            try:
                ended[job.id] = await job.wait_status(
                    None if timeout is None else deadline - time.monotonic()
                )
            except WaitTimeout:
                if not (status := await job.status()).done:
                    raise still_waiting(status, timeout or 0) from None
                ended[job.id] = status
        return {id: ended[id] for id in wanted}

    async def cancel_jobs(self, *, labels: Mapping[str, str]) -> list[str]:
        """Ask every unfinished job that has all these labels to stop, and return their ids, newest first."""
        ids, cursor = [], None
        while True:
            body = {"labels": dict(labels), "cursor": cursor}
            page = await self._session.fetch(CancelledPage, "POST", "/v1/jobs/cancel", body=body)
            ids += page.ids
            if (cursor := page.next) is None:
                return ids

    def sandbox(
        self, *, on_waiting: Callable[[str], object] | None = None, **fields: Unpack[SandboxOptions]
    ) -> sandfleet.Starting:
        """Make a sandbox. Await it until it runs, or enter it with `async with`, which also destroys it."""
        from .sandboxes.asynchronous import Starting, create_sandbox

        return Starting(create_sandbox(self._session, fields, on_waiting))

    async def queue_sandbox(self, **fields: Unpack[SandboxOptions]) -> sandfleet.AsyncSandbox:
        """Make a sandbox, and return at once. Its `resume`, or its first use, waits until it runs."""
        from .sandboxes.asynchronous import queue_sandbox

        return await queue_sandbox(self._session, fields)

    async def get_sandbox(self, id: str, *, check: bool = True) -> sandfleet.AsyncSandbox:
        """A handle on an existing sandbox. This does not wake it, and without `check` makes no request."""
        sandbox = sandfleet.AsyncSandbox(self._session, id)
        if check:
            await sandbox.status()
        return sandbox

    def sandboxes(
        self,
        *,
        state: Literal[models.sandboxes.SandboxState, "waiting"] | None = None,
        labels: Mapping[str, str] | None = None,
        limit: int | None = None,
        search: str | None = None,
    ) -> AsyncGenerator[sandfleet.SandboxStatus, None]:
        """The tenant's sandboxes, newest first, with those destroyed recently."""
        return self._session.pages(
            "sandboxes", sandfleet.SandboxStatus, limit, **_filters(state, labels), search=search
        )

    def snapshots(
        self, *, labels: Mapping[str, str] | None = None, limit: int | None = None
    ) -> AsyncGenerator[sandfleet.Snapshot, None]:
        """The tenant's snapshots, newest first."""
        return self._session.pages("snapshots", sandfleet.Snapshot, limit, **_filters(None, labels))

    async def get_snapshot(self, id: str) -> sandfleet.Snapshot:
        """One snapshot. Raises NotFound if it has expired or was removed."""
        return await self._session.fetch(sandfleet.Snapshot, "GET", route_of("snapshot", "snapshots", id))

    async def remove_snapshot(self, id: str) -> sandfleet.Snapshot:
        """Remove a snapshot. Jobs and sandboxes that need it already are not harmed."""
        return await self._session.fetch(sandfleet.Snapshot, "DELETE", route_of("snapshot", "snapshots", id))

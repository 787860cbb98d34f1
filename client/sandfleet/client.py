"""The blocking client. It runs the coroutines of `AsyncClient` over a transport that never suspends."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, Unpack

import httpx

import sandfleet

from . import models
from .admin import AdminCalls
from .async_client import AsyncClient
from .batches import BatchCalls
from .governance import GovernanceCalls
from .jobs import Job
from .keywords import JobOptions, SandboxOptions
from .models.results import Export, JobStatus, Result, State
from .models.spec.job import JobSpec
from .staging import StagingCalls
from .templates import TemplateCalls
from .transfer.shared_inputs import SharedInputs
from .transport.connections import BlockingTransport, iter_sync, run_sync
from .usage import UsageCalls
from .volumes import VolumeCalls


class _OverBlockingTransport(AsyncClient):
    _transport = BlockingTransport


class Client(BatchCalls, TemplateCalls, StagingCalls, VolumeCalls, GovernanceCalls, AdminCalls, UsageCalls):
    """A connection to a fleet, safe to share between threads.

    With no `url` and no SANDFLEET_URL it uses the embedded fleet, which starts on demand. `ca_file` names
    the certificates to trust for an https server. Calls retry for `patience` seconds while the server is
    unreachable.

    `untrusted` names a stranger, such as a pull request, whose jobs this client submits. They then save no
    volume, have groups of their own, and get no local file from outside the working folder.
    """

    _async: AsyncClient

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        ca_file: str | Path | None = None,
        patience: float = 120.0,
        untrusted: str | None = None,
    ) -> None:
        self._async = _OverBlockingTransport(
            url, token=token, ca_file=ca_file, patience=patience, untrusted=untrusted
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections. Jobs go on."""
        run_sync(self._async.close())

    def ping(self) -> None:
        """Return once the server answers and accepts the token. This starts the embedded fleet."""
        run_sync(self._async.ping())

    def send_request(self, method: str, target: str, body: bytes = b"") -> httpx.Response:
        """Send one raw request with this client's token, as a proxy would. Read and close the response.

        `target` is the path with its query. There is no retry, and an error's status does not raise.
        """
        return run_sync(self._async.send_request(method, target, body))

    def submit(
        self, command: str | Sequence[str], *, traceparent: str | None = None, **fields: Unpack[JobOptions]
    ) -> Job:
        """Upload the job's local inputs and queue it. The keywords are the fields of a job.

        A list is the command's argv, and a string runs in `/bin/sh -c`.
        """
        return Job(run_sync(self._async.submit(command, traceparent=traceparent, **fields)))

    def run(
        self, command: str | Sequence[str], *, traceparent: str | None = None, **fields: Unpack[JobOptions]
    ) -> Result:
        """Submit a job and wait for it. A failed command is a result, not an exception."""
        return self.submit(command, traceparent=traceparent, **fields).wait()

    def prepare(self, job: Mapping[str, Any], *, shared: SharedInputs | None = None) -> JobSpec:
        """The first half of `submit`: check a job's fields and upload its inputs. Nothing runs yet.

        Give many jobs the same `shared`, and the inputs that they have in common are read only once.
        """
        return run_sync(self._async.prepare(job, shared=shared))

    def enqueue(self, spec: JobSpec, *, traceparent: str | None = None) -> Job:
        """The second half of `submit`: queue a job that `prepare` returned."""
        return Job(run_sync(self._async.enqueue(spec, traceparent=traceparent)))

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
    ) -> Generator[Result, None, None]:
        """Run the jobs as one batch, each `repeat` times, and yield results in input order or as they end.

        Each job is a mapping like `JobFields`. At most `window` jobs are submitted and not yet yielded, and
        closing the iterator cancels those. A batch with a `name` continues: what has finished under that
        name does not run again. A job can refer to one before it by that job's `name`.
        """
        batch: dict[str, Any] = {"name": name, "concurrency": concurrency, "max_errors": max_errors}
        return iter_sync(self._async.map(jobs, ordered=ordered, window=window, repeat=repeat, **batch))

    def job(self, id: str) -> Job:
        """A handle on an existing job. This makes no request."""
        return Job(self._async.job(id))

    def jobs(
        self,
        *,
        state: Literal[State, "waiting"] | None = None,
        labels: Mapping[str, str] | None = None,
        limit: int | None = None,
        batch: str | None = None,
        search: str | None = None,
        export: Export | None = None,
    ) -> Generator[JobStatus, None, None]:
        """The tenant's recent jobs, newest first, without their output and artifacts.

        `search` is a part of an id, a name or a label, or `NAME=VALUE`. `export="held"` finds held artifacts.
        """
        return iter_sync(
            self._async.jobs(
                state=state, labels=labels, limit=limit, batch=batch, search=search, export=export
            )
        )

    def wait_all(self, ids: Iterable[str], timeout: float | None = None) -> dict[str, JobStatus]:
        """The final status of each job, by id and in the order given.

        A failed job is a result. After `timeout` seconds in all it raises `WaitTimeout`, and the jobs go on.
        """
        return run_sync(self._async.wait_all(ids, timeout))

    def cancel_jobs(self, *, labels: Mapping[str, str]) -> list[str]:
        """Ask every unfinished job that has all these labels to stop, and return their ids, newest first.

        It does not wait for them to end. Giving no label is an error.
        """
        return run_sync(self._async.cancel_jobs(labels=labels))

    def sandbox(
        self, *, on_waiting: Callable[[str], object] | None = None, **fields: Unpack[SandboxOptions]
    ) -> sandfleet.Sandbox:
        """Make a sandbox, and return when it runs. Leaving a `with` block destroys it.

        The keywords are a job's for its machine and its inputs, with `lifetime` and `idle_timeout`. While a
        sandbox lives, its `idempotency_key` gives that one. If it cannot start at once, `on_waiting` is
        called with the reason.
        """
        return sandfleet.Sandbox(run_sync(self._async.sandbox(on_waiting=on_waiting, **fields)))

    def queue_sandbox(self, **fields: Unpack[SandboxOptions]) -> sandfleet.Sandbox:
        """Make a sandbox, and return at once. Its `resume`, or its first use, waits until it runs."""
        return sandfleet.Sandbox(run_sync(self._async.queue_sandbox(**fields)))

    def get_sandbox(self, id: str, *, check: bool = True) -> sandfleet.Sandbox:
        """A handle on an existing sandbox. This does not wake it, and without `check` makes no request."""
        return sandfleet.Sandbox(run_sync(self._async.get_sandbox(id, check=check)))

    def sandboxes(
        self,
        *,
        state: Literal[models.sandboxes.SandboxState, "waiting"] | None = None,
        labels: Mapping[str, str] | None = None,
        limit: int | None = None,
        search: str | None = None,
    ) -> Generator[sandfleet.SandboxStatus, None, None]:
        """The tenant's sandboxes, newest first, with those destroyed recently."""
        return iter_sync(self._async.sandboxes(state=state, labels=labels, limit=limit, search=search))

    def snapshots(
        self, *, labels: Mapping[str, str] | None = None, limit: int | None = None
    ) -> Generator[sandfleet.Snapshot, None, None]:
        """The tenant's snapshots, newest first."""
        return iter_sync(self._async.snapshots(labels=labels, limit=limit))

    def get_snapshot(self, id: str) -> sandfleet.Snapshot:
        """One snapshot. Raises NotFound if it has expired or was removed."""
        return run_sync(self._async.get_snapshot(id))

    def remove_snapshot(self, id: str) -> sandfleet.Snapshot:
        """Remove a snapshot. Jobs and sandboxes that need it already are not harmed."""
        return run_sync(self._async.remove_snapshot(id))

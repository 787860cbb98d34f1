"""The blocking SDK."""

import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from . import admin, batches, sandbox_core
from .batch_map import map_jobs
from .jobs import Core
from .models import secrets, space
from .models.batches import BatchStatus
from .models.results import JobStatus, LogChunk, Result, State
from .models.sandboxes import SandboxState, SandboxStatus, Snapshot
from .models.secrets import Secret
from .models.space import Pruned
from .sandbox_core import SandboxCore
from .sandboxes import Sandbox
from .transport.connections import BlockingTransport, iter_sync, run_sync
from .transport.session import ApiSession


class Job:
    """A handle on a job. It holds only the id, so any client of the same tenant can make one."""

    def __init__(self, core: Core, id: str) -> None:
        self._core = core
        self.id = id

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    def status(self) -> JobStatus:
        """The job as it is now."""
        return run_sync(self._core.status(self.id))

    def wait(self, timeout: float | None = None) -> Result:
        """Wait for the end. A failed command is a result; only `timeout` raises, and the job goes on.

        The result's `undelivered` names output that was cut, missing artifacts and a VM that was not kept.
        """
        return run_sync(self._core.wait(self.id, timeout))

    def cancel(self) -> JobStatus:
        """Ask for the job to stop, without waiting. A job that has ended stays as it is."""
        return run_sync(self._core.cancel(self.id))

    def remove(self) -> None:
        """Delete an ended job with its logs and artifacts, to free space."""
        run_sync(space.remove_job(self._core.session, self.id))

    def logs(
        self, follow: bool = False, *, attempt: int | None = None, notices: bool = False
    ) -> Generator[LogChunk, None, None]:
        """The output so far of one attempt, by default the latest. `follow` goes on until the job ends."""
        return iter_sync(self._core.logs(self.id, follow=follow, attempt=attempt, notices=notices))

    def download(self, folder: str | os.PathLike[str], *, outside_links: bool = False) -> list[Path]:
        """Write the artifacts of an ended job into `folder`, and return their paths.

        If one is missing, it writes the rest and raises `Undelivered`. A link that leads out of `folder`
        is logged and not made, unless you ask for `outside_links`.
        """
        return run_sync(self._core.download(self.id, folder, outside_links=outside_links))


class Client:
    """A connection to a fleet, safe to share between threads.

    With no `url` and no SANDFLEET_URL it uses the embedded fleet, which starts on demand. `ca_file` names
    the certificates that vouch for an https server. Calls ride out an outage of `patience` seconds.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        ca_file: str | Path | None = None,
        patience: float = 120.0,
    ) -> None:
        self._core = Core(ApiSession(BlockingTransport, url, token, ca_file, patience))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections. Jobs go on."""
        run_sync(self._core.session.transport.close())

    def submit(self, command: str | Sequence[str], *, traceparent: str | None = None, **fields: Any) -> Job:
        """Upload the job's local inputs and queue it. The keywords are the fields of a job."""
        return Job(self._core, run_sync(self._core.submit({"command": command, **fields}, traceparent)))

    def run(self, command: str | Sequence[str], **fields: Any) -> Result:
        """Submit a job and wait for it."""
        return self.submit(command, **fields).wait()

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

        At most `window` jobs are submitted and not yet yielded. Closing the iterator cancels those.
        A batch with a `name` continues: what has finished under that name does not run again.
        """
        batch = {"name": name, "concurrency": concurrency, "max_errors": max_errors}
        return iter_sync(map_jobs(self._core, jobs, batch, ordered=ordered, window=window, repeat=repeat))

    def batches(self, *, limit: int | None = None) -> Generator[BatchStatus, None, None]:
        """The tenant's batches, newest first."""
        return iter_sync(batches.listed(self._core.session, limit))

    def cancel_batch(self, id: str) -> BatchStatus:
        """Cancel the unfinished jobs of a batch, without waiting."""
        return run_sync(batches.cancel(self._core.session, id))

    def job(self, id: str) -> Job:
        """A handle on an existing job. This makes no request."""
        return Job(self._core, id)

    def jobs(
        self,
        *,
        state: State | None = None,
        labels: Mapping[str, str] | None = None,
        limit: int | None = None,
        batch: str | None = None,
    ) -> Generator[JobStatus, None, None]:
        """The tenant's recent jobs, newest first, without their output and artifacts."""
        return iter_sync(self._core.jobs(state, labels, limit, batch))

    def sandbox(self, **fields: Any) -> Sandbox:
        """Make a sandbox, and return when it runs. Leaving a `with` block destroys it.

        The keywords are a job's for its machine, with `lifetime` and `idle_timeout`.
        """
        core, _ = run_sync(SandboxCore.create(self._core.session, fields))
        return Sandbox(core)

    def get_sandbox(self, id: str) -> Sandbox:
        """A handle on an existing sandbox. This does not wake it."""
        sandbox = Sandbox(SandboxCore(self._core.session, id))
        sandbox.status()
        return sandbox

    def sandboxes(
        self,
        *,
        state: SandboxState | None = None,
        labels: Mapping[str, str] | None = None,
        limit: int | None = None,
    ) -> Generator[SandboxStatus, None, None]:
        """The tenant's sandboxes, newest first, with those destroyed recently."""
        return iter_sync(sandbox_core.sandboxes(self._core.session, state, labels, limit))

    def snapshots(self, *, limit: int | None = None) -> Generator[Snapshot, None, None]:
        """The tenant's snapshots, newest first."""
        return iter_sync(sandbox_core.snapshots(self._core.session, limit))

    def remove_snapshot(self, id: str) -> Snapshot:
        """Nothing new can start from it. Jobs and sandboxes that need it already are not harmed."""
        return run_sync(sandbox_core.remove_snapshot(self._core.session, id))

    def prune(self, *, older_than: float | str) -> Pruned:
        """Delete the tenant's ended jobs, idle batches, unused uploads and cached build steps of that age."""
        return run_sync(space.prune(self._core.session, older_than))

    def set_secret(
        self,
        name: str,
        value: str,
        *,
        hosts: Sequence[str] | None = None,
        templates: Sequence[str] | None = None,
        expires: float | str | None = None,
    ) -> Secret:
        """Store or replace a secret. With `hosts` it is brokered: guests get only a placeholder."""
        fields = {"value": value, "hosts": hosts, "templates": templates, "expires": expires}
        return run_sync(secrets.put(self._core.session, name, fields))

    def secrets(self) -> list[Secret]:
        """The tenant's secrets, without their values."""
        return run_sync(secrets.listed(self._core.session))

    def remove_secret(self, name: str) -> Secret:
        """Work that names it no longer starts or resumes."""
        return run_sync(secrets.remove(self._core.session, name))

    def approve(self, id: str, *, note: str = "", artifacts: bool = False) -> JobStatus | SandboxStatus:
        """Let a held job or sandbox start, or release held artifacts. If both are held, say `artifacts`."""
        return run_sync(admin.decide(self._core.session, id, "approve", note, artifacts))

    def reject(self, id: str, *, note: str = "", artifacts: bool = False) -> JobStatus | SandboxStatus:
        """End a held job or sandbox, or keep the held artifacts of a job from everybody."""
        return run_sync(admin.decide(self._core.session, id, "reject", note, artifacts))

    def audit(self, id: str | None = None) -> Generator[dict[str, Any], None, None]:
        """The events of the tenant's audit trail, or of one job or sandbox, oldest first."""
        return iter_sync(admin.audit(self._core.session, id))

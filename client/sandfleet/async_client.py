"""The asyncio SDK. Each method is documented on its twin in `_client`."""

import os
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from . import admin, batches, sandbox_core
from .async_sandboxes import AsyncSandbox, Starting
from .batch_map import map_jobs
from .jobs import Core
from .models import secrets, space
from .models.batches import BatchStatus
from .models.results import JobStatus, LogChunk, Result, State
from .models.sandboxes import SandboxState, SandboxStatus, Snapshot
from .models.secrets import Secret
from .models.space import Pruned
from .sandbox_core import SandboxCore
from .transport.connections import AsyncTransport
from .transport.session import ApiSession


class AsyncJob:
    """`Job` for asyncio."""

    def __init__(self, core: Core, id: str) -> None:
        self._core = core
        self.id = id

    def __repr__(self) -> str:
        return f"AsyncJob({self.id!r})"

    async def status(self) -> JobStatus:
        return await self._core.status(self.id)

    async def wait(self, timeout: float | None = None) -> Result:
        return await self._core.wait(self.id, timeout)

    async def cancel(self) -> JobStatus:
        return await self._core.cancel(self.id)

    async def remove(self) -> None:
        await space.remove_job(self._core.session, self.id)

    def logs(
        self, follow: bool = False, *, attempt: int | None = None, notices: bool = False
    ) -> AsyncGenerator[LogChunk, None]:
        return self._core.logs(self.id, follow=follow, attempt=attempt, notices=notices)

    async def download(self, folder: str | os.PathLike[str], *, outside_links: bool = False) -> list[Path]:
        return await self._core.download(self.id, folder, outside_links=outside_links)


class AsyncClient:
    """`Client` for asyncio: await its calls, and read `map`, `jobs` and `logs` with `async for`."""

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        ca_file: str | Path | None = None,
        patience: float = 120.0,
    ) -> None:
        self._core = Core(ApiSession(AsyncTransport, url, token, ca_file, patience))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._core.session.transport.close()

    async def submit(
        self, command: str | Sequence[str], *, traceparent: str | None = None, **fields: Any
    ) -> AsyncJob:
        return AsyncJob(self._core, await self._core.submit({"command": command, **fields}, traceparent))

    async def run(self, command: str | Sequence[str], **fields: Any) -> Result:
        return await (await self.submit(command, **fields)).wait()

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
        batch = {"name": name, "concurrency": concurrency, "max_errors": max_errors}
        return map_jobs(self._core, jobs, batch, ordered=ordered, window=window, repeat=repeat)

    def batches(self, *, limit: int | None = None) -> AsyncGenerator[BatchStatus, None]:
        return batches.listed(self._core.session, limit)

    async def cancel_batch(self, id: str) -> BatchStatus:
        return await batches.cancel(self._core.session, id)

    def job(self, id: str) -> AsyncJob:
        return AsyncJob(self._core, id)

    def jobs(
        self,
        *,
        state: State | None = None,
        labels: Mapping[str, str] | None = None,
        limit: int | None = None,
        batch: str | None = None,
    ) -> AsyncGenerator[JobStatus, None]:
        return self._core.jobs(state, labels, limit, batch)

    def sandbox(self, **fields: Any) -> Starting:
        async def start() -> AsyncSandbox:
            return AsyncSandbox(*await SandboxCore.create(self._core.session, fields))

        return Starting(start())

    async def get_sandbox(self, id: str) -> AsyncSandbox:
        core = SandboxCore(self._core.session, id)
        return AsyncSandbox(core, await core.status())

    def sandboxes(
        self,
        *,
        state: SandboxState | None = None,
        labels: Mapping[str, str] | None = None,
        limit: int | None = None,
    ) -> AsyncGenerator[SandboxStatus, None]:
        return sandbox_core.sandboxes(self._core.session, state, labels, limit)

    def snapshots(self, *, limit: int | None = None) -> AsyncGenerator[Snapshot, None]:
        return sandbox_core.snapshots(self._core.session, limit)

    async def remove_snapshot(self, id: str) -> Snapshot:
        return await sandbox_core.remove_snapshot(self._core.session, id)

    async def prune(self, *, older_than: float | str) -> Pruned:
        return await space.prune(self._core.session, older_than)

    async def set_secret(
        self,
        name: str,
        value: str,
        *,
        hosts: Sequence[str] | None = None,
        templates: Sequence[str] | None = None,
        expires: float | str | None = None,
    ) -> Secret:
        fields = {"value": value, "hosts": hosts, "templates": templates, "expires": expires}
        return await secrets.put(self._core.session, name, fields)

    async def secrets(self) -> list[Secret]:
        return await secrets.listed(self._core.session)

    async def remove_secret(self, name: str) -> Secret:
        return await secrets.remove(self._core.session, name)

    async def approve(self, id: str, *, note: str = "", artifacts: bool = False) -> JobStatus | SandboxStatus:
        return await admin.decide(self._core.session, id, "approve", note, artifacts)

    async def reject(self, id: str, *, note: str = "", artifacts: bool = False) -> JobStatus | SandboxStatus:
        return await admin.decide(self._core.session, id, "reject", note, artifacts)

    def audit(self, id: str | None = None) -> AsyncGenerator[dict[str, Any], None]:
        return admin.audit(self._core.session, id)

"""The clients' calls about batches. `map` is built from them."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from typing import Any

import sandfleet

from . import models
from .errors import SandfleetError
from .models.results import JobStatus
from .transfer.untrusted import scoped
from .transport.connections import iter_sync, run_sync
from .transport.session import LONG_POLL, ApiSession, deadline_after, route_of
from .transport.tracing import submit_headers


def _route(id: str, tail: str = "") -> str:
    return route_of("batch", "batches", id) + tail


def _item(entry: sandfleet.BatchEntry) -> str:
    rerun = f',"rerun":{entry.rerun}' if entry.rerun else ""
    return f'{{"job":{entry.job},"occurrence":{entry.occurrence}{rerun}}}'


class AsyncBatchCalls:
    _session: ApiSession

    def batches(
        self, *, limit: int | None = None, search: str | None = None
    ) -> AsyncGenerator[sandfleet.BatchStatus, None]:
        """The tenant's batches, newest first. `search` is a part of an id or a name."""
        return self._session.pages("batches", sandfleet.BatchStatus, limit, search=search)

    async def batch(self, id: str) -> sandfleet.BatchStatus:
        """A batch as it is now, with its jobs counted by state."""
        return await self._session.fetch(sandfleet.BatchStatus, "GET", _route(id))

    async def batch_scores(self, id: str, *, group_by: str | Sequence[str] = ()) -> sandfleet.BatchScores:
        """The statistics of a batch's scores, overall and by the values of these labels."""
        params = {"group_by": [group_by] if isinstance(group_by, str) else list(group_by)}
        return await self._session.fetch(sandfleet.BatchScores, "GET", _route(id, "/scores"), params=params)

    async def open_batch(
        self,
        *,
        name: str | None = None,
        concurrency: int | None = None,
        max_errors: int | None = None,
        recount: bool = False,
    ) -> sandfleet.BatchStatus:
        """Make an empty batch, or continue the one with this `name`.

        With `recount`, an ended item leaves the counts until it is added again. Use it if you add them all.
        """
        if name and self._session.untrusted:
            name = scoped(self._session.untrusted, name)
        spec = models.batches.BatchSpec.parse(
            {"name": name, "concurrency": concurrency, "max_errors": max_errors}
        )
        return await self._session.fetch(
            sandfleet.BatchStatus,
            "POST",
            "/v1/batches",
            body=spec.model_dump(),
            params={"recount": recount or None},
        )

    async def add_to_batch(self, id: str, entries: Sequence[sandfleet.BatchEntry]) -> sandfleet.Receipt:
        """Queue the entries in one request, up to the first that is refused. Send parents first."""
        return sandfleet.Receipt.model_validate(await self._send_entries(_route(id, "/jobs"), entries))

    async def check_jobs(self, entries: Sequence[sandfleet.BatchEntry]) -> sandfleet.Refusal | None:
        """Ask the server which entry it would refuse first, if any. Nothing is queued."""
        answer = await self._send_entries("/v1/jobs/check", entries)
        return models.batches.Verdict.model_validate(answer).refusal

    async def _send_entries(self, route: str, entries: Sequence[sandfleet.BatchEntry]) -> Any:
        """A job too large for any request, or a batch that is gone, is a refusal of the first entry."""
        items = ",".join(map(_item, entries))
        content = f'{{"items":[{items}]}}'.encode()
        headers = {"content-type": "application/json", **submit_headers()}
        try:
            return await self._session.call("POST", route, content=content, headers=headers)
        except SandfleetError as error:
            if error.code not in ("too_large", "not_found"):
                raise
            return {"ids": [], "refusal": {"index": 0, "code": error.code, "detail": str(error)}}

    async def cancel_batch(self, id: str, *, patience: float | None = None) -> sandfleet.BatchStatus:
        """Cancel the unfinished jobs of a batch, without waiting. `patience` shortens the retries."""
        route, deadline = _route(id, "/cancel"), deadline_after(patience)
        return await self._session.fetch(sandfleet.BatchStatus, "POST", route, deadline=deadline)

    async def wait_any(self, ids: Iterable[str], timeout: float) -> dict[str, JobStatus]:
        """Those of the jobs that have ended, by id, as soon as there is one. After `timeout` it is empty."""
        found: dict[str, JobStatus] = {}
        left, more = set(ids), True
        while left and (more or (timeout > 0 and not found)):
            wait = 0 if found else min(timeout, LONG_POLL)
            page = await self._session.call("POST", "/v1/jobs/wait", body={"ids": sorted(left), "wait": wait})
            found |= {job["id"]: JobStatus.model_validate(job) for job in page["jobs"]}
            left, more, timeout = left - found.keys(), page.get("more", False), timeout - wait
        return found


class BatchCalls:
    _async: AsyncBatchCalls

    def batches(
        self, *, limit: int | None = None, search: str | None = None
    ) -> Generator[sandfleet.BatchStatus, None, None]:
        """The tenant's batches, newest first. `search` is a part of an id or a name."""
        return iter_sync(self._async.batches(limit=limit, search=search))

    def batch(self, id: str) -> sandfleet.BatchStatus:
        """A batch as it is now, with its jobs counted by state."""
        return run_sync(self._async.batch(id))

    def batch_scores(self, id: str, *, group_by: str | Sequence[str] = ()) -> sandfleet.BatchScores:
        """The statistics of a batch's scores, overall and by the values of these labels."""
        return run_sync(self._async.batch_scores(id, group_by=group_by))

    def open_batch(
        self,
        *,
        name: str | None = None,
        concurrency: int | None = None,
        max_errors: int | None = None,
        recount: bool = False,
    ) -> sandfleet.BatchStatus:
        """Make an empty batch, or continue the one with this `name`.

        With `recount`, an ended item leaves the counts until it is added again. Use it if you add them all.
        """
        return run_sync(
            self._async.open_batch(name=name, concurrency=concurrency, max_errors=max_errors, recount=recount)
        )

    def add_to_batch(self, id: str, entries: Sequence[sandfleet.BatchEntry]) -> sandfleet.Receipt:
        """Queue the entries in one request, up to the first that is refused. Send parents first."""
        return run_sync(self._async.add_to_batch(id, entries))

    def check_jobs(self, entries: Sequence[sandfleet.BatchEntry]) -> sandfleet.Refusal | None:
        """Ask the server which entry it would refuse first, if any. Nothing is queued."""
        return run_sync(self._async.check_jobs(entries))

    def cancel_batch(self, id: str, *, patience: float | None = None) -> sandfleet.BatchStatus:
        """Cancel the unfinished jobs of a batch, without waiting. `patience` shortens the retries."""
        return run_sync(self._async.cancel_batch(id, patience=patience))

    def wait_any(self, ids: Iterable[str], timeout: float) -> dict[str, JobStatus]:
        """Those of the jobs that have ended, by id, as soon as there is one. After `timeout` it is empty."""
        return run_sync(self._async.wait_any(ids, timeout))

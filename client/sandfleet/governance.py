"""The clients' calls about secrets, approvals, the audit trail and retention."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import aclosing
from typing import Any

import sandfleet

from . import models
from .errors import InvalidRequest, NotFound, RateLimited
from .jobs import resumable
from .models.results import JobStatus
from .models.spec.fields import SHA256
from .models.spec.inputs import UPLOAD
from .transport.connections import iter_sync, run_sync
from .transport.session import ApiSession, Retries


def _work_route(id: str, tail: str) -> str:
    if not re.fullmatch(r"(job|sbx)_[0-9a-f]{25}", id):
        raise NotFound(f"no job or sandbox has the id {id!r:.80}")
    return f"/v1/{'jobs' if id.startswith('job') else 'sandboxes'}/{id}/{tail}"


def _secret_route(name: str) -> str:
    models.secrets.check_secret_name(name)
    return f"/v1/secrets/{name}"


class AsyncGovernanceCalls:
    _session: ApiSession

    async def set_secret(
        self,
        name: str,
        value: str | None = None,
        *,
        hosts: Sequence[str] | None = None,
        requests: Sequence[str] | None = None,
        templates: Sequence[str] | None = None,
        expires: float | str | None = None,
        minter: str | None = None,
        tenant: str | None = None,
    ) -> sandfleet.Secret:
        """Store or replace a secret. With `hosts` it is brokered: guests get only a placeholder."""
        scope = {"hosts": hosts, "requests": requests, "templates": templates, "expires": expires}
        body = models.secrets.SecretSpec.parse_given(
            {"value": value, "minter": minter, **scope}
        ).request_body()
        route, params = _secret_route(name), {"tenant": tenant}
        return await self._session.fetch(sandfleet.Secret, "PUT", route, body=body, params=params)

    async def secrets(self, *, tenant: str | None = None) -> list[sandfleet.Secret]:
        """The tenant's secrets, without their values."""
        return await self._session.listing("/v1/secrets", "secrets", sandfleet.Secret, tenant=tenant)

    async def remove_secret(self, name: str, *, tenant: str | None = None) -> sandfleet.Secret:
        """Remove a secret. Work that names it no longer starts or resumes."""
        return await self._session.fetch(
            sandfleet.Secret, "DELETE", _secret_route(name), params={"tenant": tenant}
        )

    async def spec(self, id: str) -> dict[str, Any]:
        """All that a job or sandbox was submitted with, as an approver needs it."""
        return dict(await self._session.call("GET", _work_route(id, "spec")))

    def read_upload(self, id: str, source: str) -> AsyncGenerator[bytes, None]:
        """The bytes of an `upload:SHA256` that the `spec` of a job or sandbox names. It needs `approve`."""
        if not re.fullmatch(UPLOAD + SHA256, source):
            raise InvalidRequest(f"{source!r:.80} is not upload:SHA256, as in the `source` of an input")
        return resumable(self._session, _work_route(id, f"uploads/{source.removeprefix(UPLOAD)}"), {})

    async def approve(
        self, id: str, *, note: str = "", artifacts: bool = False, change: int | None = None
    ) -> JobStatus | sandfleet.SandboxStatus:
        """Let a held job or sandbox start, or release held artifacts. If both are held, say `artifacts`."""
        return await self._decide(id, "approve", note, artifacts, change)

    async def reject(
        self, id: str, *, note: str = "", artifacts: bool = False, change: int | None = None
    ) -> JobStatus | sandfleet.SandboxStatus:
        """End a held job or sandbox, or keep the held artifacts of a job from everybody."""
        return await self._decide(id, "reject", note, artifacts, change)

    async def _decide(
        self, id: str, verb: str, note: str, artifacts: bool, change: int | None
    ) -> JobStatus | sandfleet.SandboxStatus:
        asked = {"what": "artifacts" if artifacts else None, "change": change, "note": note}
        body = models.policy.Decision.parse_given(asked).request_body()
        answer = await self._session.call("POST", _work_route(id, verb), body=body)
        return (JobStatus if id.startswith("job") else sandfleet.SandboxStatus).model_validate(answer)

    async def audit(
        self, id: str | None = None, *, tenant: str | None = None
    ) -> AsyncGenerator[dict[str, Any], None]:
        """The events of the tenant's audit trail, or of one job or sandbox, oldest first."""
        async with aclosing(self.audit_lines(id, tenant=tenant)) as lines:
            async for line in lines:
                yield json.loads(line)

    async def audit_lines(
        self, id: str | None = None, *, tenant: str | None = None
    ) -> AsyncGenerator[bytes, None]:
        """Like `audit`, but each event as its stored line of JSON, for an export."""
        await self._session.ping()  # waits through a restart, which the stream itself cannot
        retries = Retries(self._session)
        while True:
            try:
                async with aclosing(
                    self._session.lines("/v1/audit", {"subject": id, "tenant": tenant})
                ) as lines:
                    async for line in lines:
                        yield line
                return
            except RateLimited as error:  # it comes before any line
                await retries.after(error)

    async def verify_audit(self, *, tenant: str | None = None) -> sandfleet.AuditHead:
        """Check the hash chain of the whole audit trail, and return its head. A broken one raises."""
        head = await self._session.fetch(
            sandfleet.AuditHead, "GET", "/v1/audit/head", params={"tenant": tenant}
        )
        chain = models.audit.ChainVerifier(head)
        async with aclosing(self.audit_lines(tenant=tenant)) as lines:
            async for line in lines:
                chain.add(line)
        return chain.finish()

    async def prune(self, *, older_than: float | str) -> sandfleet.Pruned:
        """Delete the tenant's ended jobs, idle batches, unused uploads and cached build steps of that age."""
        body, removed = models.fleet.Prune.parse({"older_than": older_than}).model_dump(), Counter[str]()
        while True:
            step = await self._session.fetch(sandfleet.Pruned, "POST", "/v1/prune", body=body)
            removed.update(step.model_dump(exclude={"more"}))
            if not step.more:
                return sandfleet.Pruned.model_validate(removed)


class GovernanceCalls:
    _async: AsyncGovernanceCalls

    def set_secret(
        self,
        name: str,
        value: str | None = None,
        *,
        hosts: Sequence[str] | None = None,
        requests: Sequence[str] | None = None,
        templates: Sequence[str] | None = None,
        expires: float | str | None = None,
        minter: str | None = None,
        tenant: str | None = None,
    ) -> sandfleet.Secret:
        """Store or replace a secret. With `hosts` it is brokered: guests get only a placeholder.

        `requests`, such as "POST /v1/messages", are then the only ones that may carry it.
        In place of a `value`, `minter` names a command of the workers that makes one for each attempt.
        Only an operator may name another `tenant`, here and in the other calls.
        """
        scope: dict[str, Any] = {
            "hosts": hosts,
            "requests": requests,
            "templates": templates,
            "expires": expires,
        }
        return run_sync(self._async.set_secret(name, value, minter=minter, tenant=tenant, **scope))

    def secrets(self, *, tenant: str | None = None) -> list[sandfleet.Secret]:
        """The tenant's secrets, without their values."""
        return run_sync(self._async.secrets(tenant=tenant))

    def remove_secret(self, name: str, *, tenant: str | None = None) -> sandfleet.Secret:
        """Remove a secret. Work that names it no longer starts or resumes."""
        return run_sync(self._async.remove_secret(name, tenant=tenant))

    def spec(self, id: str) -> dict[str, Any]:
        """All that a job or sandbox was submitted with, as an approver needs it."""
        return run_sync(self._async.spec(id))

    def read_upload(self, id: str, source: str) -> Generator[bytes, None, None]:
        """The bytes of an `upload:SHA256` that the `spec` of a job or sandbox names. It needs `approve`."""
        return iter_sync(self._async.read_upload(id, source))

    def approve(
        self, id: str, *, note: str = "", artifacts: bool = False, change: int | None = None
    ) -> JobStatus | sandfleet.SandboxStatus:
        """Let a held job or sandbox start, or release held artifacts. If both are held, say `artifacts`.

        `change` is the number of a sandbox's `held_change`, which its owner may then make.
        """
        return run_sync(self._async.approve(id, note=note, artifacts=artifacts, change=change))

    def reject(
        self, id: str, *, note: str = "", artifacts: bool = False, change: int | None = None
    ) -> JobStatus | sandfleet.SandboxStatus:
        """End a held job or sandbox, or keep the held artifacts of a job from everybody."""
        return run_sync(self._async.reject(id, note=note, artifacts=artifacts, change=change))

    def audit(
        self, id: str | None = None, *, tenant: str | None = None
    ) -> Generator[dict[str, Any], None, None]:
        """The events of the tenant's audit trail, or of one job or sandbox, oldest first."""
        return iter_sync(self._async.audit(id, tenant=tenant))

    def audit_lines(
        self, id: str | None = None, *, tenant: str | None = None
    ) -> Generator[bytes, None, None]:
        """Like `audit`, but each event as its stored line of JSON, for an export."""
        return iter_sync(self._async.audit_lines(id, tenant=tenant))

    def verify_audit(self, *, tenant: str | None = None) -> sandfleet.AuditHead:
        """Check the hash chain of the whole audit trail, and return its head. A broken one raises."""
        return run_sync(self._async.verify_audit(tenant=tenant))

    def prune(self, *, older_than: float | str) -> sandfleet.Pruned:
        """Delete the tenant's ended jobs, idle batches, unused uploads and cached build steps of that age."""
        return run_sync(self._async.prune(older_than=older_than))

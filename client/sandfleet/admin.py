"""The clients' calls about workers, tenants and tokens."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Unpack

import sandfleet

from . import models
from .errors import InvalidRequest, NotFound
from .keywords import TenantOptions
from .transport.connections import run_sync
from .transport.session import ApiSession

_DRAIN_POLL = 0.5


def _route(collection: str, name: str, tail: str = "") -> str:
    if not re.fullmatch(models.fleet.NAME, name):
        raise InvalidRequest(f"{name!r:.70} is not a name: use up to 63 letters, digits, dots, - and _")
    return f"/v1/{collection}/{name}{tail}"


class AsyncAdminCalls:
    _session: ApiSession

    async def status(self) -> sandfleet.FleetStatus:
        """The fleet's version, its ready workers, and how many of the tenant's jobs wait and run."""
        return await self._session.fetch(sandfleet.FleetStatus, "GET", "/v1/status")

    async def workers(self) -> list[sandfleet.WorkerStatus]:
        """The workers, with what each offers and uses."""
        return await self._session.listing("/v1/workers", "workers", sandfleet.WorkerStatus)

    async def drain(self, name: str, *, wait: bool = False) -> sandfleet.WorkerStatus:
        """Give a worker no more jobs. With `wait`, return when its last job has ended or moved."""
        worker = await self._session.fetch(sandfleet.WorkerStatus, "POST", _route("workers", name, "/drain"))
        while wait and worker.used.slots:
            await self._session.transport.sleep(_DRAIN_POLL)
            if not (found := [each for each in await self.workers() if each.name == name]):
                raise NotFound(f"worker {name} has left the fleet")
            worker = found[0]
        return worker

    async def undrain(self, name: str) -> sandfleet.WorkerStatus:
        """End a worker's drain or quarantine."""
        return await self._session.fetch(sandfleet.WorkerStatus, "DELETE", _route("workers", name, "/drain"))

    async def tenants(self) -> list[sandfleet.TenantStatus]:
        """All tenants for an operator, and for anybody else their own."""
        return await self._session.listing("/v1/tenants", "tenants", sandfleet.TenantStatus)

    async def tenant(self, name: str) -> sandfleet.TenantStatus:
        """A tenant's rules, and what it uses."""
        return await self._session.fetch(sandfleet.TenantStatus, "GET", _route("tenants", name))

    async def set_tenant(self, name: str, **rules: Unpack[TenantOptions]) -> sandfleet.TenantStatus:
        """Create a tenant, or change the given rules of one. None lifts a limit."""
        route, body = _route("tenants", name), models.fleet.TenantRules.parse(rules).request_body()
        return await self._session.fetch(sandfleet.TenantStatus, "PATCH", route, body=body)

    async def webhook_secret(self, tenant: str) -> str:
        """The secret that signs a tenant's webhooks, for `verify_webhook`."""
        return str((await self._session.call("GET", _route("tenants", tenant, "/webhook-secret")))["secret"])

    async def create_token(
        self,
        *,
        tenant: str | None = None,
        roles: Sequence[models.fleet.Role] = ("submit",),
        expires: float | str = "90d",
        note: str = "",
        sandbox: str | None = None,
    ) -> sandfleet.NewToken:
        """Make a token, by default for the caller's tenant. Its value is in this result only.

        With `sandbox` it reaches only that one, and making it needs no admin.
        """
        request = models.fleet.TokenRequest.parse_given(
            {"tenant": tenant, "roles": roles, "expires": expires, "note": note, "sandbox": sandbox}
        )
        # Not repeated after an outage: that could make a second token which nobody has seen.
        return await self._session.fetch(
            sandfleet.NewToken, "POST", "/v1/tokens", body=request.request_body(), deadline=0
        )

    async def tokens(self, *, tenant: str | None = None) -> list[sandfleet.TokenStatus]:
        """A tenant's valid tokens, without their values."""
        return await self._session.listing("/v1/tokens", "tokens", sandfleet.TokenStatus, tenant=tenant)

    async def revoke_token(self, id: str) -> sandfleet.TokenStatus:
        """End a token at once, on every server. Give its id, not its value."""
        if not re.fullmatch(r"[0-9a-f]{12}", id):
            raise InvalidRequest("give the token's id, as `sandfleet token list` shows it, and not the token")
        return await self._session.fetch(sandfleet.TokenStatus, "DELETE", f"/v1/tokens/{id}")

    async def e2b(self, *, enabled: bool | None = None) -> sandfleet.E2bStatus:
        """Whether the E2B front is on. With `enabled`, first turn the embedded fleet's on or off."""
        if enabled is None:
            return await self._session.fetch(sandfleet.E2bStatus, "GET", "/v1/e2b")
        return await self._session.fetch(sandfleet.E2bStatus, "PUT", "/v1/e2b", body={"enabled": enabled})


class AdminCalls:
    _async: AsyncAdminCalls

    def status(self) -> sandfleet.FleetStatus:
        """The fleet's version, its ready workers, and how many of the tenant's jobs wait and run."""
        return run_sync(self._async.status())

    def workers(self) -> list[sandfleet.WorkerStatus]:
        """The workers, with what each offers and uses."""
        return run_sync(self._async.workers())

    def drain(self, name: str, *, wait: bool = False) -> sandfleet.WorkerStatus:
        """Give a worker no more jobs. With `wait`, return when its last job has ended or moved.

        Its sandboxes and preemptible jobs move to other workers, and its other jobs finish.
        """
        return run_sync(self._async.drain(name, wait=wait))

    def undrain(self, name: str) -> sandfleet.WorkerStatus:
        """End a worker's drain or quarantine."""
        return run_sync(self._async.undrain(name))

    def tenants(self) -> list[sandfleet.TenantStatus]:
        """All tenants for an operator, and for anybody else their own."""
        return run_sync(self._async.tenants())

    def tenant(self, name: str) -> sandfleet.TenantStatus:
        """A tenant's rules, and what it uses."""
        return run_sync(self._async.tenant(name))

    def set_tenant(self, name: str, **rules: Unpack[TenantOptions]) -> sandfleet.TenantStatus:
        """Create a tenant, or change the given rules of one. None lifts a limit."""
        return run_sync(self._async.set_tenant(name, **rules))

    def webhook_secret(self, tenant: str) -> str:
        """The secret that signs a tenant's webhooks, for `verify_webhook`."""
        return run_sync(self._async.webhook_secret(tenant))

    def create_token(
        self,
        *,
        tenant: str | None = None,
        roles: Sequence[models.fleet.Role] = ("submit",),
        expires: float | str = "90d",
        note: str = "",
        sandbox: str | None = None,
    ) -> sandfleet.NewToken:
        """Make a token, by default for the caller's tenant. Its value is in this result only.

        With `sandbox` it reaches only that one, and making it needs no admin.
        """
        return run_sync(
            self._async.create_token(tenant=tenant, roles=roles, expires=expires, note=note, sandbox=sandbox)
        )

    def tokens(self, *, tenant: str | None = None) -> list[sandfleet.TokenStatus]:
        """A tenant's valid tokens, without their values."""
        return run_sync(self._async.tokens(tenant=tenant))

    def revoke_token(self, id: str) -> sandfleet.TokenStatus:
        """End a token at once, on every server. Give its id, not its value."""
        return run_sync(self._async.revoke_token(id))

    def e2b(self, *, enabled: bool | None = None) -> sandfleet.E2bStatus:
        """Whether the E2B front is on. With `enabled`, first turn the embedded fleet's on or off."""
        return run_sync(self._async.e2b(enabled=enabled))

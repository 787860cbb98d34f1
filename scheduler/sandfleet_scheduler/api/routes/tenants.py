"""Tenants and their tokens."""

from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query
from pydantic import Field

from sandfleet.errors import NotFound
from sandfleet.models.fleet import NAME, NewToken, Role, TenantRules, TenantStatus, TokenRequest, TokenStatus
from sandfleet.models.results import ResponseModel
from sandfleet_store.ledger import Ledger
from sandfleet_store.ledger.accounts.tenants import Tenant
from sandfleet_store.runtime.registries import check_registries

from ..auth import Admin, Member, Operator, Submitter
from ..services import Shared

router = APIRouter(tags=["access"])

Name = Annotated[str, Path(pattern=NAME)]


class TenantList(ResponseModel):
    tenants: list[TenantStatus]


class TokenList(ResponseModel):
    tokens: list[TokenStatus]


class WebhookSecret(ResponseModel):
    secret: str


class Identity(ResponseModel):
    tenant: str
    roles: list[Role]
    operator: bool = Field(description="Whether the caller runs the fleet")
    name: str = Field(description="The `actor` of the caller's events in the audit trail")
    sandbox: str | None = Field(None, description="The one sandbox that the token reaches")


async def _report(ledger: Ledger, tenant: Tenant) -> TenantStatus:
    return tenant.report(await ledger.accounts.space(tenant.name))


async def visible_tenant(
    caller: Member,
    services: Shared,
    tenant: Annotated[str | None, Query(pattern=NAME, description="For operators; default: your own")] = None,
) -> Tenant:
    """Another tenant's name gets the same answer as one that does not exist."""
    name = tenant or caller.tenant
    if (name == caller.tenant or caller.is_operator) and (found := await services.ledger.tenants.get(name)):
        return found
    raise NotFound(f"there is no tenant {name}")


ChosenTenant = Annotated[Tenant, Depends(visible_tenant)]


@router.get("/whoami")
async def get_identity(caller: Member) -> Identity:
    """The tenant and roles of the caller's token."""
    roles = sorted(caller.roles)
    return Identity(
        tenant=caller.tenant,
        roles=roles,
        operator=caller.is_operator,
        name=caller.name,
        sandbox=caller.sandbox,
    )


@router.get("/tenants")
async def list_tenants(caller: Member, services: Shared) -> TenantList:
    """All tenants for an operator, and for anybody else their own."""
    ledger = services.ledger
    tenants = await ledger.tenants.all() if caller.is_operator else [await visible_tenant(caller, services)]
    return TenantList(tenants=[await _report(ledger, tenant) for tenant in tenants])


@router.get("/tenants/{name}")
async def get_tenant(name: Name, caller: Member, services: Shared) -> TenantStatus:
    """A tenant's rules, and what it uses."""
    return await _report(services.ledger, await visible_tenant(caller, services, name))


@router.patch("/tenants/{name}")
async def set_tenant(name: Name, change: TenantRules, caller: Operator, services: Shared) -> TenantStatus:
    """Create a tenant, or change the given rules of one."""
    named = [
        *change.private_packages,
        *(change.policy.registries or ()),
        *change.policy.packages.registries(),
    ]
    check_registries(named, services.settings.registries)
    tenant = await services.ledger.tenants.get(name)
    given = {field: getattr(change, field) for field in change.model_fields_set}
    await services.ledger.tenants.put(name, tenant.rules.model_copy(update=given) if tenant else change)
    services.limits.rules_changed(name)
    noted = change.model_dump(mode="json", exclude_unset=True)
    await services.ledger.audit.note(name, "tenant.changed", name, caller.name, rules=noted)
    return await _report(services.ledger, await visible_tenant(caller, services, name))


@router.get("/tenants/{name}/webhook-secret")
async def get_webhook_secret(name: Name, caller: Admin, services: Shared) -> WebhookSecret:
    """The secret that signs the tenant's webhooks."""
    return WebhookSecret(
        secret=await services.backends.webhook_secret(await visible_tenant(caller, services, name))
    )


@router.post("/tokens", status_code=201)
async def create_token(request: TokenRequest, caller: Submitter, services: Shared) -> NewToken:
    """Make a token. Its value is in this answer only. This needs `admin`, unless it is for one `sandbox`."""
    if not request.sandbox:
        caller.need("admin")
    tenant = (await visible_tenant(caller, services, request.tenant)).name
    if request.sandbox:
        await services.records.get(tenant, request.sandbox, "sandbox")
    if not caller.is_operator:  # who may have to let somebody in to free space
        await services.ledger.accounts.check_ledger_quota(tenant)
    new = await services.ledger.tokens.create(tenant, request, None if caller.has("admin") else caller.id)
    await services.ledger.audit.note(
        new.tenant, "token.created", new.id, caller.name, roles=new.roles, note=new.note, sandbox=new.sandbox
    )
    return new


@router.get("/tokens")
async def list_tokens(caller: Admin, tenant: ChosenTenant, services: Shared) -> TokenList:
    """The valid tokens of a tenant, by default the caller's."""
    return TokenList(tokens=await services.ledger.tokens.of(tenant.name))


@router.delete("/tokens/{token_id}")
async def revoke_token(token_id: str, caller: Submitter, services: Shared) -> TokenStatus:
    """End a token at once, on every server. This needs `admin`, unless the caller is its `parent`."""
    token = await services.ledger.tokens.get(token_id)
    if not (token and token.parent == caller.id):
        caller.need("admin")
    if token is None or not (token.tenant == caller.tenant or caller.is_operator):
        raise NotFound(f"no valid token has the id {token_id!r:.14}; `sandfleet token list` shows the ids")
    await services.ledger.tokens.revoke(token_id)
    await services.ledger.audit.note(token.tenant, "token.revoked", token_id, caller.name)
    return token

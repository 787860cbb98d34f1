"""Tenants and their tokens."""

from typing import Annotated

from fastapi import APIRouter, Path, Query

from sandfleet._errors import NotFound
from sandfleet._fleet import NAME, NewToken, TenantRules, TenantStatus, TokenRequest, TokenStatus
from sandfleet._results import Reported
from sandfleet_store.ledger.tenants import Tenant

from .auth import Admin, Caller, Member, Operator
from .context import Context, Shared

router = APIRouter(tags=["access"])

Name = Annotated[str, Path(pattern=NAME)]


class TenantList(Reported):
    tenants: list[TenantStatus]


class TokenList(Reported):
    tokens: list[TokenStatus]


class WebhookSecret(Reported):
    secret: str


async def _visible(context: Context, caller: Caller, name: str | None) -> Tenant:
    """Another tenant's name gets the same answer as one that does not exist."""
    name = name or caller.tenant
    if (name == caller.tenant or caller.is_operator) and (tenant := await context.ledger.tenants.get(name)):
        return tenant
    raise NotFound(f"there is no tenant {name}")


@router.get("/tenants")
async def list_tenants(caller: Member, context: Shared) -> TenantList:
    """All tenants for an operator, and for anybody else their own."""
    tenants = (
        await context.ledger.tenants.all() if caller.is_operator else [await _visible(context, caller, None)]
    )
    return TenantList(tenants=[tenant.report() for tenant in tenants])


@router.get("/tenants/{name}")
async def get_tenant(name: Name, caller: Member, context: Shared) -> TenantStatus:
    """A tenant's rules, and what it uses."""
    return (await _visible(context, caller, name)).report()


@router.patch("/tenants/{name}")
async def set_tenant(name: Name, change: TenantRules, caller: Operator, context: Shared) -> TenantStatus:
    """Create a tenant, or change the given rules of one."""
    tenant = await context.ledger.tenants.get(name)
    rules = tenant.rules.model_copy(update=change.model_dump(exclude_unset=True)) if tenant else change
    await context.ledger.tenants.put(name, rules)
    return (await _visible(context, caller, name)).report()


@router.get("/tenants/{name}/webhook-secret")
async def get_webhook_secret(name: Name, caller: Admin, context: Shared) -> WebhookSecret:
    """The secret that signs the tenant's webhooks."""
    return WebhookSecret(secret=context.fleet.webhook_secret(await _visible(context, caller, name)))


@router.post("/tokens", status_code=201)
async def create_token(request: TokenRequest, caller: Admin, context: Shared) -> NewToken:
    """Make a token. Its value is in this answer only."""
    return await context.ledger.tokens.create((await _visible(context, caller, request.tenant)).name, request)


@router.get("/tokens")
async def list_tokens(
    caller: Admin, context: Shared, tenant: Annotated[str | None, Query(pattern=NAME)] = None
) -> TokenList:
    """The valid tokens of a tenant, by default the caller's."""
    return TokenList(tokens=await context.ledger.tokens.of((await _visible(context, caller, tenant)).name))


@router.delete("/tokens/{token_id}")
async def revoke_token(token_id: str, caller: Admin, context: Shared) -> TokenStatus:
    """End a token at once, on every server."""
    token = await context.ledger.tokens.get(token_id)
    if token is None or not (token.tenant == caller.tenant or caller.is_operator):
        raise NotFound(f"no valid token has the id {token_id!r:.14}; `sandfleet token list` shows the ids")
    await context.ledger.tokens.revoke(token_id)
    return token

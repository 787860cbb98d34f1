"""A tenant's secrets. No route returns a value."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Path

from sandfleet.errors import Forbidden, NotFound
from sandfleet.models.secrets import Secret, SecretList, SecretSpec
from sandfleet.models.spec.fields import SECRET_NAME
from sandfleet_store.backends import Backends
from sandfleet_store.secrets.exposure import closed_between

from ..auth import Admin
from ..paging import NameCursor, page_of
from ..services import Shared
from .tenants import ChosenTenant

router = APIRouter(tags=["secrets"])

Name = Annotated[str, Path(pattern=SECRET_NAME)]


async def _changed(
    backends: Backends, tenant: str, name: str, change: Callable[[], Awaitable[Secret]]
) -> Secret:
    before = await backends.values(tenant, [name])
    secret = await change()
    after = await backends.values(tenant, [name])
    closed = await closed_between(backends.ledger.grants, tenant, name, before, after)
    return secret.model_copy(update={"closed": closed})


@router.put("/secrets/{secret}")
async def set_secret(
    secret: Name, spec: SecretSpec, caller: Admin, tenant: ChosenTenant, services: Shared
) -> Secret:
    """Store or replace one. Running work keeps its value. `closed` lists the memory that holds that."""
    if spec.minter and not caller.is_operator:
        raise Forbidden("a minter runs with the fleet's own credentials, so only an operator can name one")
    try:
        await services.backends.vault.get(tenant.name, [secret])  # one that has leaked can always be replaced
    except NotFound:
        await services.ledger.accounts.check_ledger_quota(tenant.name)
    put = partial(services.backends.vault.put, tenant.name, secret, spec, caller.name)
    return await _changed(services.backends, tenant.name, secret, put)


@router.get("/secrets")
async def list_secrets(tenant: ChosenTenant, services: Shared, cursor: NameCursor = "") -> SecretList:
    """By name. Read on while `next` is set."""

    async def read(name: str) -> Secret | None:
        found = (await services.backends.vault.find(tenant.name, [name])).get(name)
        return found.secret if found else None

    names = [name for name in await services.backends.vault.names(tenant.name) if name > cursor]
    secrets, last = await page_of(names, read)
    return SecretList(secrets=secrets, next=last)


@router.delete("/secrets/{secret}")
async def remove_secret(secret: Name, caller: Admin, tenant: ChosenTenant, services: Shared) -> Secret:
    """Work that names it no longer starts. `closed` lists the memory that holds it."""
    remove = partial(services.backends.vault.remove, tenant.name, secret, caller.name)
    return await _changed(services.backends, tenant.name, secret, remove)

"""A tenant's secrets. No route returns a value."""

from typing import Annotated

from fastapi import APIRouter, Path

from sandfleet._errors import Forbidden
from sandfleet._secrets import Secret, SecretList, SecretSpec
from sandfleet._spec import SECRET_NAME

from .access import Chosen
from .auth import Admin
from .context import Shared

router = APIRouter(tags=["secrets"])

Name = Annotated[str, Path(pattern=SECRET_NAME)]


@router.put("/secrets/{secret}")
async def set_secret(
    secret: Name, spec: SecretSpec, caller: Admin, tenant: Chosen, context: Shared
) -> Secret:
    """Store or replace one. Work that is running keeps the value that it has."""
    if spec.minter and not caller.is_operator:
        raise Forbidden("a minter runs with the fleet's own credentials, so only an operator can name one")
    return await context.fleet.vault.put(tenant.name, secret, spec, caller.name)


@router.get("/secrets")
async def list_secrets(tenant: Chosen, context: Shared) -> SecretList:
    """By name."""
    return SecretList(secrets=await context.fleet.vault.listed(tenant.name))


@router.delete("/secrets/{secret}")
async def remove_secret(secret: Name, caller: Admin, tenant: Chosen, context: Shared) -> Secret:
    """Work that names it no longer starts or resumes."""
    return await context.fleet.vault.remove(tenant.name, secret, caller.name)

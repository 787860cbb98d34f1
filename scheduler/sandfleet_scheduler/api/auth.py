"""Who is calling, and what they may do."""

from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from sandfleet.errors import Forbidden, Unauthorized
from sandfleet.models.fleet import Role
from sandfleet_store.ledger.accounts.tenants import DEFAULT

from .services import Services

FIRST_TOKEN = "make the first one with `sandfleet token bootstrap`, where the server's settings are"


@dataclass(frozen=True)
class Caller:
    tenant: str
    roles: frozenset[Role]
    token: str | None = field(default=None, repr=False)
    name: str = "owner"  # in the audit trail

    @property
    def is_operator(self) -> bool:
        """The admins of the default tenant run the fleet. Other admins manage their own tenant's tokens."""
        return self.tenant == DEFAULT and "admin" in self.roles

    def has(self, role: Role) -> bool:
        return bool(self.roles & {role, "admin"})

    def need(self, role: Role) -> None:
        if not self.has(role):
            raise Forbidden(f"this needs a token with the role `{role}`")


_OWNER = Caller(DEFAULT, frozenset({"admin"}))


async def identify(context: Services, token: str | None) -> Caller:
    if token is None:
        if context.trusted:
            return _OWNER
        raise Unauthorized(
            f"this server needs a token: set SANDFLEET_TOKEN. If there is none yet, {FIRST_TOKEN}"
        )
    status = await context.ledger.tokens.check(token)
    return Caller(status.tenant, frozenset(status.roles), token, f"token {status.id}")


async def _member(request: Request) -> Caller:
    caller: Caller = request.scope["caller"]
    return caller


Member = Annotated[Caller, Depends(_member)]


async def _submitter(caller: Member) -> Caller:
    caller.need("submit")
    return caller


async def _approver(caller: Member) -> Caller:
    caller.need("approve")
    return caller


async def _admin(caller: Member) -> Caller:
    caller.need("admin")
    return caller


async def _operator(caller: Member) -> Caller:
    if not caller.is_operator:
        raise Forbidden(f"this needs an admin token of the tenant `{DEFAULT}`, which runs the fleet")
    return caller


Submitter = Annotated[Caller, Depends(_submitter)]
Approver = Annotated[Caller, Depends(_approver)]
Admin = Annotated[Caller, Depends(_admin)]
Operator = Annotated[Caller, Depends(_operator)]
# For the OpenAPI description.
NEEDS: dict[object, str] = {
    _submitter: "submit",
    _approver: "approve",
    _admin: "admin",
    _operator: "operator",
}

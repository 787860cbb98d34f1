"""Who is calling, and what they may do."""

from dataclasses import dataclass
from typing import Annotated, Self

from fastapi import Request, Security
from fastapi.security import HTTPBearer, SecurityScopes

from sandfleet.errors import Forbidden, Unauthorized
from sandfleet.models.fleet import Role, TokenStatus
from sandfleet_store.ledger.accounts.tenants import DEFAULT
from sandfleet_store.ledger.accounts.tokens import Tokens

FIRST_TOKEN = "make the first one with `sandfleet token bootstrap`, where the server's settings are"
_OF_ANY_TOKEN = {"get_identity", "get_limits"}
_OF_A_SANDBOX = {"get_sandbox", "resume_sandbox", "freeze_sandbox"}
_TAGS_INSIDE = {"sandbox traffic", "sandbox files", "sandbox code"}


@dataclass(frozen=True)
class Caller:
    tenant: str
    roles: frozenset[Role]
    name: str = "owner"  # in the audit trail
    id: str | None = None  # of its token
    sandbox: str | None = None  # the only one that it reaches

    @property
    def is_operator(self) -> bool:
        """The admins of the default tenant run the fleet. Other admins manage their own tenant's tokens."""
        return self.tenant == DEFAULT and "admin" in self.roles

    def has(self, role: str) -> bool:
        return bool(self.roles & {role, "admin"}) or (role == "submit" and "templates" in self.roles)

    @property
    def maker(self) -> str | None:
        """Whose templates it may change, or None for anybody's."""
        return None if self.has("templates") else self.name

    def need(self, role: str) -> None:
        if role == "operator" and not self.is_operator:
            raise Forbidden(f"this needs an admin token of the tenant `{DEFAULT}`, which runs the fleet")
        if not self.has(role):
            raise Forbidden(f"this needs a token with the role `{role}`")

    async def recheck(self, tokens: Tokens) -> None:
        """For streams, which a revoked token ends too."""
        if self.id:
            await tokens.check_id(self.id)

    @classmethod
    def of(cls, token: TokenStatus) -> Self:
        return cls(token.tenant, frozenset(token.roles), f"token {token.id}", token.id, token.sandbox)


_OWNER = Caller(DEFAULT, frozenset({"admin"}))


async def identify(tokens: Tokens, token: str | None, *, trusted: bool) -> Caller:
    """A `trusted` server takes a request without a token as its owner's."""
    if token is None:
        if trusted:
            return _OWNER
        raise Unauthorized(
            f"this server needs a token: set SANDFLEET_TOKEN. If there is none yet, {FIRST_TOKEN}"
        )
    return Caller.of(await tokens.check(token))


def _check_sandbox(request: Request, sandbox: str) -> None:
    """A new route is closed to such a token until it is named here."""
    route = request.scope["route"]
    if route.name in _OF_ANY_TOKEN:
        return
    inside = _TAGS_INSIDE.intersection(route.tags) or route.name in _OF_A_SANDBOX
    if not inside or request.path_params.get("sandbox_id") != sandbox:
        raise Forbidden(f"this needs another token: this one only works inside the sandbox {sandbox}")


class _Token(HTTPBearer):
    """Checks the role that a route needs, and shows it in the OpenAPI description."""

    async def __call__(self, request: Request, roles: SecurityScopes) -> Caller:  # type: ignore[override]
        caller: Caller = request.scope["caller"]  # the middleware has checked the token
        if caller.sandbox:
            _check_sandbox(request, caller.sandbox)
        for role in roles.scopes:
            caller.need(role)
        return caller


_TOKEN = _Token(
    scheme_name="token",
    description="An operation lists the role that it needs. `templates` includes `submit`, "
    "`admin` includes all, and `operator` stands for an `admin` of the tenant `default`.",
)
Member = Annotated[Caller, Security(_TOKEN)]
Submitter = Annotated[Caller, Security(_TOKEN, scopes=["submit"])]
TemplateKeeper = Annotated[Caller, Security(_TOKEN, scopes=["templates"])]
Approver = Annotated[Caller, Security(_TOKEN, scopes=["approve"])]
Admin = Annotated[Caller, Security(_TOKEN, scopes=["admin"])]
Operator = Annotated[Caller, Security(_TOKEN, scopes=["operator"])]

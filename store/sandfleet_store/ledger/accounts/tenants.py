"""Tenants: their rules, and what they use."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from sandfleet.models.fleet import TenantRules, TenantStatus
from sandfleet.models.policy import Policy
from sandfleet.models.spec.network import BUILT_IN_REGISTRIES
from sandfleet.models.spec.units import MIB

from ..connection import LedgerSection, key
from ..scheduling.view import ResourceVector
from .space import UsedSpace

DEFAULT = "default"
# The embedded fleet's owner shares it with nobody, so these replace the defaults.
_OWNER_DEFAULTS = {
    "max_stored": None,
    "max_ledger": None,
    "max_requests": None,
    "max_waiting": None,
    "max_warm_shapes": None,
    "private_packages": list(BUILT_IN_REGISTRIES),
}


@lru_cache(256)
def read_policy(text: str) -> Policy:
    """Every submit and claim reads one, and it can be long."""
    return Policy.model_validate_json(text)


def read_rules(fields: Mapping[str, str]) -> TenantRules:
    """The rules in force, from the fields of a tenant's record."""
    stored = TenantRules.model_validate_json(fields["rules"])
    defaults = _OWNER_DEFAULTS if fields.get("owner") else {}
    unset = {name: value for name, value in defaults.items() if name not in stored.model_fields_set}
    return stored.model_copy(update=unset | {"policy": read_policy(fields["policy"])})


@dataclass(frozen=True)
class Tenant:
    name: str
    rules: TenantRules
    queued: int
    used: ResourceVector
    salt: str  # of the keys derived for this tenant
    snapshot_bytes: int = 0
    audit_bytes: int = 0

    @property
    def trail_exceeds_quota(self) -> bool:
        """Whether its stored audit trail alone is larger than `max_stored`."""
        return self.rules.max_stored is not None and self.audit_bytes > self.rules.max_stored * MIB

    def report(self, space: UsedSpace) -> TenantStatus:
        return TenantStatus(
            name=self.name,
            queued=self.queued,
            used=self.used.report(),
            snapshot_bytes=self.snapshot_bytes,
            stored_bytes=space.stored,
            ledger_bytes=space.ledger,
            **dict(self.rules) | {"policy": self.rules.policy.model_dump(exclude_defaults=True)},
        )


class Tenants(LedgerSection):
    async def ensure_default(self) -> None:
        if not await self.get(DEFAULT):
            await self.put(DEFAULT, TenantRules(), replace=False)

    async def mark_embedded(self) -> None:
        """The tenant `default` is this fleet's owner, who has only the limits that they set."""
        if not await self._call("HEXISTS", key("tenant", DEFAULT), "owner"):
            await self._call("HSET", key("tenant", DEFAULT), "owner", 1)

    async def put(self, name: str, rules: TenantRules, *, replace: bool = True) -> None:
        # These are stored only once they are set, since their defaults depend on the tenant.
        unset = _OWNER_DEFAULTS.keys() - rules.model_fields_set
        put, record = "HSET" if replace else "HSETNX", key("tenant", name)
        await self._connection.write(
            ("SADD", key("tenants"), name),
            ("HSETNX", record, "salt", secrets.token_hex(16)),
            # Scripts decode `rules` at every submit, and need nothing of the policy.
            (put, record, "rules", rules.model_dump_json(exclude={"policy", *unset})),
            (put, record, "policy", rules.policy.model_dump_json(exclude_defaults=True)),
        )

    async def get(self, name: str) -> Tenant | None:
        fields = await self._connection.hash("tenant", name)
        if "rules" not in fields:
            return None
        return Tenant(
            name,
            read_rules(fields),
            int(fields.get("queued", 0)),
            ResourceVector.read(fields, "used_"),
            fields["salt"],
            int(fields.get("snapshot_bytes", 0)),
            int(fields.get("audit_bytes", 0)),
        )

    async def known(self, name: str) -> Tenant:
        """For a name from a token or a record. Tenants are never removed."""
        tenant = await self.get(name)
        assert tenant is not None
        return tenant

    async def names(self) -> list[str]:
        return sorted(await self._call("SMEMBERS", key("tenants")))

    async def all(self) -> list[Tenant]:
        return [tenant for name in await self.names() if (tenant := await self.get(name))]

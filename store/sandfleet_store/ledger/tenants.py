"""Tenants: their rules, and what they use."""

import secrets
from dataclasses import dataclass

from sandfleet._fleet import TenantRules, TenantStatus

from .connection import Connection, key
from .view import Room

DEFAULT = "default"


@dataclass(frozen=True)
class Tenant:
    name: str
    rules: TenantRules
    queued: int
    used: Room
    salt: str  # of the keys derived for this tenant
    snapshot_bytes: int = 0

    def report(self) -> TenantStatus:
        return TenantStatus(
            name=self.name,
            queued=self.queued,
            used=self.used.report(),
            snapshot_bytes=self.snapshot_bytes,
            **dict(self.rules),
        )


class Tenants:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def ensure_default(self) -> None:
        await self.put(DEFAULT, TenantRules(), replace=False)

    async def put(self, name: str, rules: TenantRules, *, replace: bool = True) -> None:
        with self._connection.redis() as redis:
            change = redis.pipeline(transaction=True).sadd(key("tenants"), name)
            change.hsetnx(key("tenant", name), "salt", secrets.token_hex(16))
            (change.hset if replace else change.hsetnx)(key("tenant", name), "rules", rules.model_dump_json())
            await change.execute()

    async def get(self, name: str) -> Tenant | None:
        if not (fields := await self._connection.hash("tenant", name)):
            return None
        rules = TenantRules.model_validate_json(fields["rules"])
        return Tenant(
            name,
            rules,
            int(fields.get("queued", 0)),
            Room.read(fields, "used_"),
            fields["salt"],
            int(fields.get("snapshot_bytes", 0)),
        )

    async def all(self) -> list[Tenant]:
        with self._connection.redis() as redis:
            names = sorted(await redis.smembers(key("tenants")))
        return [tenant for name in names if (tenant := await self.get(name.decode()))]

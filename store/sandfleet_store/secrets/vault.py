"""Tenants' secrets. The ledger holds each value sealed to its tenant, name, hosts and scope."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from sandfleet.errors import InvalidRequest, NotFound
from sandfleet.models.secrets import Secret, SecretSpec

from ..ledger.accounts.audit import details
from ..ledger.connection import FORMAT, LedgerConnection, key
from .keys import Keyring, KeyStore

MAX_SECRETS = 1000


@dataclass(frozen=True)
class StoredSecret:
    secret: Secret
    sealed: str
    text: str  # as it is in the ledger

    @classmethod
    def parse(cls, text: str) -> "StoredSecret":
        fields = json.loads(text)
        return cls(Secret.model_validate(fields), fields["sealed"], text)

    @property
    def expired(self) -> bool:
        return bool(self.secret.expires_at and self.secret.expires_at <= datetime.now(UTC))

    def value(self, keyring: Keyring) -> str:
        """Empty for a secret that a minter supplies."""
        return keyring.unseal(self.sealed, _associated_data(self.secret)).decode()


def no_such_secret(tenant: str, name: str) -> str:
    advice = f"store it with `sandfleet secret set {name}`"
    return f"tenant {tenant} has no secret {name}, or it has expired; {advice}"


def _associated_data(secret: Secret) -> str:
    """The associated data of the encryption, so that write access to Redis cannot redirect a secret."""
    limit = [secret.requests] if secret.requests else []  # release 0.1.0 sealed without it
    bound = json.dumps([secret.hosts, secret.templates, secret.minter, *limit])
    return f"secret {secret.name} of tenant {secret.tenant} {bound}"


def _encode(secret: Secret, value: str, keyring: Keyring) -> str:
    sealed = keyring.seal(value.encode(), _associated_data(secret))
    return json.dumps(
        {"format": FORMAT, **secret.model_dump(mode="json", exclude={"closed"}), "sealed": sealed}
    )


class Vault:
    def __init__(self, connection: LedgerConnection, keys: KeyStore) -> None:
        self._connection, self._keys = connection, keys

    async def put(self, tenant: str, name: str, spec: SecretSpec, actor: str) -> Secret:
        now, scope = datetime.now(UTC), spec.model_dump(include={"minter", "hosts", "requests", "templates"})
        expires_at = now + timedelta(seconds=spec.expires) if spec.expires else None
        secret = Secret(name=name, tenant=tenant, created_at=now, expires_at=expires_at, **scope)
        noted = {"event": "secret.set", "actor": actor, "more": details(scope)}
        outcome = "rotated"
        while outcome == "rotated":
            keyring = await self._keys.load()
            stored = _encode(secret, spec.value or "", keyring)
            outcome = await self._change(secret, stored=stored, generation=keyring.newest, **noted)
        if outcome == "full":
            raise InvalidRequest(
                f"tenant {tenant} has {MAX_SECRETS} secrets, which is the limit; remove some"
            )
        return secret

    async def find(self, tenant: str, names: Sequence[str]) -> dict[str, StoredSecret]:
        """The named secrets that exist and have not expired."""
        return {
            stored.secret.name: stored for stored in await self._read(tenant, names) if not stored.expired
        }

    async def get(self, tenant: str, names: Sequence[str]) -> list[StoredSecret]:
        found = await self.find(tenant, names)
        if absent := [name for name in names if name not in found]:
            raise NotFound(no_such_secret(tenant, absent[0]))
        return [found[name] for name in names]

    async def names(self, tenant: str) -> list[str]:
        return sorted(await self._connection.call("HKEYS", key("secrets", tenant)))

    async def remove(self, tenant: str, name: str, actor: str) -> Secret:
        [stored] = await self.get(tenant, [name])
        await self._change(stored.secret, event="secret.removed", actor=actor)
        return stored.secret

    async def purge_expired(self, tenant: str) -> None:
        for stored in await self._all(tenant):
            if stored.expired:
                await self._change(stored.secret, seen=stored.text, event="secret.expired")

    async def reseal(self, tenant: str) -> int:
        """Encrypt all of a tenant's secrets with the newest key, and return how many there are."""
        found = await self._all(tenant)
        keyring = await self._keys.load()
        for stored in found:
            fresh = _encode(stored.secret, stored.value(keyring), keyring)
            await self._change(stored.secret, seen=stored.text, stored=fresh)
        return len(found)

    async def _all(self, tenant: str) -> list[StoredSecret]:
        """A few at a time, as all of them can be 100 MiB."""
        names, found = await self.names(tenant), []
        for start in range(0, len(names), 8):
            found += await self._read(tenant, names[start : start + 8])
        return found

    async def _read(self, tenant: str, names: Sequence[str]) -> list[StoredSecret]:
        texts = await self._connection.call("HMGET", key("secrets", tenant), *names) if names else []
        return [StoredSecret.parse(text) for text in texts if text]

    async def _change(self, secret: Secret, **change: str | int) -> str:
        where = {"tenant": secret.tenant, "name": secret.name, "most": MAX_SECRETS}
        return str(await self._connection.run("secrets/put_secret", **where, **change))

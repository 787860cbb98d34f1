"""Bearer tokens. The ledger holds only their hashes."""

import hashlib
import hmac
import json
import re
import secrets
from datetime import UTC, datetime, timedelta

from sandfleet.errors import InvalidRequest, Unauthorized
from sandfleet.models.fleet import NewToken, TokenRequest, TokenStatus

from ..connection import LedgerConnection, key

MAX_TOKENS = 10_000
_AT_ONCE = 200
_TOKEN = re.compile(r"sf_([0-9a-f]{12})_[0-9a-f]{64}")


def _hash(token: str) -> str:
    # 256 random bits cannot be guessed, so a slow hash would add nothing.
    return hashlib.sha256(token.encode()).hexdigest()


class Tokens:
    def __init__(self, connection: LedgerConnection) -> None:
        self._connection = connection

    async def create(self, tenant: str, request: TokenRequest) -> NewToken:
        now, token_id = datetime.now(UTC), secrets.token_hex(6)
        token = f"sf_{token_id}_{secrets.token_hex(32)}"
        status = TokenStatus(
            id=token_id,
            tenant=tenant,
            roles=sorted(set(request.roles)),
            note=request.note,
            created_at=now,
            expires_at=now + timedelta(seconds=request.expires),
        )
        with self._connection.redis() as redis:
            with_expired = await redis.scard(key("tokens", tenant))
        if with_expired >= MAX_TOKENS and len(await self.of(tenant)) >= MAX_TOKENS:
            raise InvalidRequest(f"tenant {tenant} has {MAX_TOKENS} tokens, which is the limit; revoke some")
        stored = json.dumps({**status.model_dump(mode="json"), "hash": _hash(token)})
        keep = max(int(request.expires * 1000), 1)
        await self._connection.run(
            "accounts/put_token", id=token_id, tenant=tenant, stored=stored, keep=str(keep)
        )
        return NewToken(token=token, **dict(status))

    async def check(self, token: str) -> TokenStatus:
        if match := _TOKEN.fullmatch(token):
            with self._connection.redis() as redis:
                stored = await redis.get(key("token", match[1]))
            if stored and hmac.compare_digest(json.loads(stored)["hash"], _hash(token)):
                return TokenStatus.model_validate_json(stored)
        raise Unauthorized("the token is unknown, expired or revoked; ask your tenant's admin for a new one")

    async def get(self, token_id: str) -> TokenStatus | None:
        with self._connection.redis() as redis:
            stored = await redis.get(key("token", token_id))
        return TokenStatus.model_validate_json(stored) if stored else None

    async def of(self, tenant: str) -> list[TokenStatus]:
        """The tenant's valid tokens, oldest first. Expired ones leave the index here."""
        found = []
        with self._connection.redis() as redis:
            all_ids = [token_id.decode() for token_id in await redis.smembers(key("tokens", tenant))]
            for start in range(0, len(all_ids), _AT_ONCE):
                ids = all_ids[start : start + _AT_ONCE]
                stored = await redis.mget([key("token", token_id) for token_id in ids])
                if gone := [token_id for token_id, text in zip(ids, stored, strict=True) if not text]:
                    await redis.srem(key("tokens", tenant), *gone)
                found += [TokenStatus.model_validate_json(text) for text in stored if text]
        return sorted(found, key=lambda status: status.created_at)

    async def revoke(self, token_id: str) -> None:
        await self._connection.run("accounts/put_token", id=token_id)

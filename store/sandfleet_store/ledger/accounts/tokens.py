"""Bearer tokens. The ledger holds only their hashes."""

import hashlib
import hmac
import json
import re
import secrets
from datetime import UTC, datetime, timedelta

from sandfleet.errors import InvalidRequest, Unauthorized
from sandfleet.models.fleet import NewToken, TokenRequest, TokenStatus

from ..connection import LedgerSection, key

MAX_TOKENS = 10_000
_AT_ONCE = 200
_INVALID = "the token is unknown, expired or revoked; ask your tenant's admin for a new one"
_TOKEN = re.compile(r"sf_([0-9a-f]{12})_[0-9a-f]{64}")


def _hash(token: str, sandbox: str | None) -> str:
    """256 random bits cannot be guessed, so a slow hash would add nothing.

    With the sandbox in it, a server that knows no such limit refuses the token.
    """
    return hashlib.sha256(f"{token}{sandbox or ''}".encode()).hexdigest()


class Tokens(LedgerSection):
    async def create(self, tenant: str, request: TokenRequest, parent: str | None = None) -> NewToken:
        now, token_id = datetime.now(UTC), secrets.token_hex(6)
        token = f"sf_{token_id}_{secrets.token_hex(32)}"
        status = TokenStatus(
            id=token_id,
            tenant=tenant,
            roles=sorted(set(request.roles)),
            note=request.note,
            sandbox=request.sandbox,
            parent=parent,
            created_at=now,
            expires_at=now + timedelta(seconds=request.expires),
        )
        with_expired = await self._call("SCARD", key("tokens", tenant))
        # Tokens for one sandbox never keep an admin from making another.
        most = MAX_TOKENS - MAX_TOKENS // 10 * bool(request.sandbox)
        if with_expired >= most and len(await self.of(tenant)) >= most:
            raise InvalidRequest(f"tenant {tenant} has {most} tokens, which is the limit; revoke some")
        stored = json.dumps({**status.model_dump(mode="json"), "hash": _hash(token, request.sandbox)})
        keep = max(int(request.expires * 1000), 1)
        await self._run("accounts/put_token", id=token_id, tenant=tenant, stored=stored, keep=str(keep))
        return NewToken(token=token, **dict(status))

    async def check(self, token: str) -> TokenStatus:
        if match := _TOKEN.fullmatch(token):
            stored = await self._call("GET", key("token", match[1]))
            fields = json.loads(stored or "{}")
            if stored and hmac.compare_digest(fields["hash"], _hash(token, fields.get("sandbox"))):
                status = TokenStatus.model_validate(fields)
                if not status.parent or await self.get(status.parent):
                    return status
        raise Unauthorized(_INVALID)

    async def check_id(self, token_id: str) -> TokenStatus:
        """For one whose holder has proved that in another way."""
        if (status := await self.get(token_id)) and (not status.parent or await self.get(status.parent)):
            return status
        raise Unauthorized(_INVALID)

    async def get(self, token_id: str) -> TokenStatus | None:
        stored = await self._call("GET", key("token", token_id))
        return TokenStatus.model_validate_json(stored) if stored else None

    async def of(self, tenant: str) -> list[TokenStatus]:
        """Its valid tokens, oldest first. Those that have expired or lost their parent leave here."""
        found = []
        all_ids = await self._call("SMEMBERS", key("tokens", tenant))
        for start in range(0, len(all_ids), _AT_ONCE):
            ids = all_ids[start : start + _AT_ONCE]
            stored = await self._call("MGET", *(key("token", token_id) for token_id in ids))
            if gone := [token_id for token_id, text in zip(ids, stored, strict=True) if not text]:
                await self._call("SREM", key("tokens", tenant), *gone)
            found += [TokenStatus.model_validate_json(text) for text in stored if text]
        parents = {None, *(status.id for status in found)}
        for status in found:
            if status.parent not in parents:
                await self.revoke(status.id)
        return sorted(
            (status for status in found if status.parent in parents), key=lambda status: status.created_at
        )

    async def revoke(self, token_id: str) -> None:
        await self._run("accounts/put_token", id=token_id)

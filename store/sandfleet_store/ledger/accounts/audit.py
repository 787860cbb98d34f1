"""The newest events of each tenant's audit trail, which wait here until a server chains and stores them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from sandfleet.models.audit import GENESIS, AuditHead

from ..connection import LedgerSection, decoded, key

_READ_AT_ONCE = 1 << 20  # bytes


def details(fields: Mapping[str, Any]) -> str:
    """As text, which passes through Lua unchanged."""
    return json.dumps({name: value for name, value in fields.items() if value not in (None, [], {}, "")})


def _id_in(event: Mapping[str, Any]) -> str:
    """Other subjects do not matter to the script, whose parser of JSON refuses some text."""
    return subject if (subject := str(event.get("subject"))).isascii() else ""


class Audit(LedgerSection):
    async def note(self, tenant: str, event: str, subject: str, actor: str, /, **fields: Any) -> None:
        await self.note_all(tenant, [{"event": event, "subject": subject, "actor": actor, **fields}])

    async def note_all(self, tenant: str, events: Sequence[Mapping[str, Any]]) -> None:
        noted = [{"id": _id_in(each), "more": details(each)} for each in events]
        await self._run("audit/append", tenant=tenant, events=noted)

    async def pending(self, tenant: str, most: int) -> tuple[AuditHead, list[dict[str, Any]]]:
        """The head of the chain, and the oldest events after it: fewer than `most` where they are large."""
        most = await self._run("audit/count_pending", tenant=tenant, most=most, bytes=_READ_AT_ONCE) or 1
        with self._connection.redis() as redis:
            both = redis.pipeline(transaction=True).hgetall(key("audit_head", tenant))
            head, texts = await both.lrange(key("audit", tenant), 0, most - 1).execute()
        events = [json.loads(text.decode(errors="replace")) for text in texts]
        events = [json.loads(each.pop("more", "{}")) | each for each in events]
        return AuditHead.model_validate(decoded(head)), events

    async def waiting(self, tenant: str) -> int:
        return int(await self._call("LLEN", key("audit", tenant)))

    async def mark_sealed(self, tenant: str, after: int, count: int, hash: str, size: int = 0) -> None:
        await self._run("audit/seal", tenant=tenant, after=after, count=count, hash=hash, size=size)

    async def mark_expired(self, tenant: str, first: int) -> None:
        await self._call("HSET", key("audit_head", tenant), "first", first)

    async def drop(self, tenant: str, count: int) -> None:
        """The oldest pending events, which a restored ledger finds stored already."""
        await self._connection.write(("LTRIM", key("audit", tenant), count, -1))

    async def move_head(self, tenant: str, seq: int, hash: str) -> None:
        await self._call("HSET", key("audit_head", tenant), "seq", seq, "hash", hash)

    async def begin_after(self, tenant: str, seq: int) -> None:
        """Start a new chain."""
        await self._call("HSET", key("audit_head", tenant), "first", seq + 1, "seq", seq, "hash", GENESIS)

"""Small documents that a token keeps for a while, to put a request together over several calls."""

import json
from typing import Any

from sandfleet.errors import TooLarge

from ..accounts.space import quota_error
from ..connection import LedgerSection, key, ms

_LARGEST = 16 * 1024


class Drafts(LedgerSection):
    async def put(self, tenant: str, owner: str, name: str, content: dict[str, Any], keep: float) -> None:
        if len(text := json.dumps(content)) > _LARGEST:
            raise TooLarge(f"a draft may have {_LARGEST >> 10} KiB; send bulk data as an upload")
        asked = {"owner": owner, "name": name, "text": text, "keep": str(max(ms(keep), 1))}
        if refusal := await self._run("uploads/put_draft", tenant=tenant, **asked):
            raise quota_error(refusal, tenant)

    async def find(self, tenant: str, owner: str, name: str) -> dict[str, Any] | None:
        stored = await self._call("GET", key("draft", tenant, owner, name))
        return dict(json.loads(stored)) if stored else None

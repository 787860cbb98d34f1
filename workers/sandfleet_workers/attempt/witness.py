"""What an attempt adds to the audit trail. It is sent as it happens, so a lost worker takes little along."""

import asyncio
from typing import Any

from sandfleet_store.ledger.attempts import Claim
from sandfleet_store.ledger.audit import Audit
from sandfleet_store.patience import patiently

_GATHER = 0.5
_AT_ONCE = 200


class Witness:
    def __init__(self, audit: Audit, claim: Claim[Any]) -> None:
        self._audit, self._claim = audit, claim
        self._events: list[dict[str, Any]] = []
        self._noted = asyncio.Event()

    def note(self, event: str, /, **fields: Any) -> None:
        self._events.append(
            {"event": event, "subject": self._claim.job, "attempt": self._claim.attempt, **fields}
        )
        self._noted.set()

    async def ship(self) -> None:
        """Until cancelled."""
        while True:
            await self._noted.wait()
            await asyncio.sleep(_GATHER)
            self._noted.clear()
            await self.flush()

    async def flush(self) -> None:
        """Not while `ship` runs."""
        while batch := self._events[:_AT_ONCE]:
            await patiently("the audit trail", lambda: self._audit.note_all(self._claim.tenant, batch))
            del self._events[: len(batch)]

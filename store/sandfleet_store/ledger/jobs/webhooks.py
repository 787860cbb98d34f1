"""The outbox of webhooks. Each enters it in the same step as the change that it reports, so none is lost."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from sandfleet.models.sandboxes import SandboxState

from ..connection import LedgerSection, key, ms

MAX_IN_FLIGHT = 200  # of one tenant, with workers at a time


class StateChange(NamedTuple):
    number: int  # among those of its sandbox
    state: SandboxState
    at: int


class WebhookOutbox(LedgerSection):
    async def take(self, settle_within: float) -> list[tuple[str, str]]:
        """The tenant and job of each webhook that is due."""
        taken = await self._run("webhooks/take", settle_within=ms(settle_within), each=MAX_IN_FLIGHT)
        return [(tenant, job) for tenant, job in (webhook.split(":") for webhook in taken)]

    async def pending(self, tenant: str, job: str) -> bool:
        return await self._call("ZSCORE", key("webhooks"), f"{tenant}:{job}") is not None

    async def next_change(self, tenant: str, sandbox: str) -> StateChange | None:
        """The oldest that is not yet delivered."""
        changes = await self._call("HGET", key("webhook_changes"), f"{tenant}:{sandbox}")
        return StateChange(**json.loads(changes)[0]) if changes else None

    async def count(self) -> int:
        return int(await self._call("ZCARD", key("webhooks")))

    async def settle(
        self,
        tenant: str,
        job: str,
        *,
        failure: str | None,
        pauses: Sequence[float],
        change: int | None = None,
    ) -> str | None:
        """The Nth failure is followed by a try `pauses[N - 1]` later, if there is such a pause."""
        outcome: str | None = await self._run(
            "webhooks/settle",
            tenant=tenant,
            id=job,
            change=change,
            failure=failure,
            pauses=[ms(pause) for pause in pauses],
        )
        return outcome

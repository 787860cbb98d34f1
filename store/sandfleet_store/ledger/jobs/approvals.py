"""Verdicts on held work. The first one stands."""

from typing import Literal

from ..connection import LedgerSection, key, ms

Verdict = Literal["approved", "rejected"]


class Approvals(LedgerSection):
    async def decide(self, id: str, verdict: Verdict, actor: str, note: str) -> str | None:
        """Return the verdict that stands, or None if it was not held."""
        reason = f"rejected by {actor}" + (f": {note}" if note else "")
        asked = {"id": id, "verdict": verdict, "actor": actor, "note": note or None, "reason": reason}
        return await self._run("jobs/decide_hold", **asked) or None

    async def decide_change(
        self, sandbox: str, number: int, verdict: Verdict, actor: str, note: str
    ) -> str | None:
        """Return the verdict that stands, or None if that is not its held change."""
        asked = {"id": sandbox, "number": number, "verdict": verdict, "actor": actor, "note": note or None}
        return await self._run("sandboxes/decide_change", **asked) or None

    async def decide_export(
        self, tenant: str, job: str, verdict: Verdict, actor: str, note: str, keep: float
    ) -> str:
        asked = {"id": job, "verdict": verdict, "actor": actor, "note": note or None}
        return str(await self._run("jobs/decide_export", tenant=tenant, keep=ms(keep), **asked))

    async def export(self, job: str) -> str:
        """For a job whose export a rule holds."""
        return str(await self._call("GET", key("export", job)) or "held")

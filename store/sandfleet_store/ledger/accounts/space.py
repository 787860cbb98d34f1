"""The bytes that each tenant keeps in the object store and in Redis. `lua/lib/charges.lua` counts them."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, NamedTuple

from sandfleet.errors import QuotaExceeded, SandfleetError, TooLarge
from sandfleet.models.spec.units import format_bytes

from ..connection import LedgerSection, key

_RETRY_AFTER = 2.0
_AT_ONCE = 500
_WAYS_OUT = {
    "max_stored": "free some with `sandfleet prune`, `remove`, `snapshot remove` or `template remove`",
    "max_ledger": "cancel jobs, destroy sandboxes, or run `sandfleet prune`",
}


class UsedSpace(NamedTuple):
    stored: int
    ledger: int


def quota_error(reply: Mapping[str, Any], tenant: str) -> SandfleetError:
    """From a script's refusal. Clients wait on a 429, so it is one only where waiting helps."""
    rule = reply["refused"]
    used, quota, more = (format_bytes(int(reply[name])) for name in ("used", "quota", "more"))
    cause = f"tenant {tenant} uses {used} of its quota of {quota} (`{rule}`)"
    if reply["more"]:
        cause += f", and this needs {more} more"
    operator = (
        f"an operator can raise it with `sandfleet tenant set {tenant} --{rule.replace('_', '-')} SIZE`"
    )
    if reply.get("passes"):
        return QuotaExceeded(
            f"{cause}; wait for jobs to end, or cancel some; {operator}", retry_after=_RETRY_AFTER
        )
    return TooLarge(f"{cause}; {_WAYS_OUT[rule]}; {operator}")


class Accounts(LedgerSection):
    async def space(self, tenant: str) -> UsedSpace:
        found = await self._run("accounts/read_space", tenant=tenant)
        return UsedSpace(int(found["stored"]), int(found["ledger"]))

    async def stored_quota_error(self, tenant: str, size: int = 0) -> SandfleetError | None:
        """Why the tenant may not store that many more bytes."""
        refusal = (await self._run("accounts/read_space", tenant=tenant, more=size)).get("refusal")
        return quota_error(refusal, tenant) if refusal else None

    async def check_ledger_quota(self, tenant: str) -> None:
        """For a small record, such as a token."""
        if refusal := (await self._run("accounts/read_space", tenant=tenant, record=True)).get("refusal"):
            raise quota_error(refusal, tenant)

    async def count_artifacts(self, job: str, token: str | None, size: int) -> None:
        """Call before storing them. Without a token, for a job that has ended."""
        await self._run("accounts/count_artifacts", id=job, token=token, size=str(size))

    async def count_audit(self, tenant: str, seq: int, size: int) -> None:
        """The stored trail up to the event `seq` has this size."""
        await self._run("audit/set_size", tenant=tenant, seq=seq, size=size)

    async def why_blocked(self, tenant: str) -> str | None:
        """Why queued jobs of the tenant cannot start, if they have been blocked."""
        blocked = await self._call("EXISTS", key("blocked", tenant))
        return str(error) if blocked and (error := await self.stored_quota_error(tenant)) else None

    async def unblock(self, steps: int) -> None:
        """Let jobs start again whose tenant has room in the store again."""
        await self._repeat("scheduling/unblock", steps)

    async def collect(self) -> None:
        """Refund the keys that have expired."""
        await self._repeat("accounts/refund_expired")

    async def recount(self) -> AsyncIterator[str]:
        """Bring the charges in line with the keys. Yields the ended jobs that had none."""
        async for _ in self._scan("accounts/refund_deleted"):
            pass
        async for step in self._scan("accounts/count_keys"):
            for job in step["ended"]:
                yield job

    async def archives(
        self, tenant: str, since: float | str, until: float | str, most: int = -1
    ) -> list[str]:
        """The lists that name archived jobs of the tenant, by when the last job of each ended."""
        return list(
            await self._call("ZRANGEBYSCORE", key("archives", tenant), since, until, "LIMIT", 0, most)
        )

    async def refund_archives(self, tenant: str, lists: Sequence[str]) -> None:
        for start in range(0, len(lists), _AT_ONCE):
            await self._run("accounts/refund_archives", tenant=tenant, lists=lists[start : start + _AT_ONCE])

    async def is_counted(self, name: str) -> bool:
        """For a list that an earlier release wrote."""
        return await self._call("ZSCORE", key("counted_archives"), name) is not None

    async def count_archive(self, name: str, last: int, sizes: Mapping[str, int]) -> None:
        await self._run("accounts/count_archive", list=name, last=last, sizes=sizes)

    async def forget_counted(self, before: int) -> None:
        await self._call("ZREMRANGEBYSCORE", key("counted_archives"), "-inf", f"({before}")

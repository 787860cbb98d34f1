"""Sandboxes. Each is a record like a job's, placed like one, whose attempts are its runs between freezes."""

from ..connection import LedgerSection, ms
from .record import JobRecord


class Sandboxes(LedgerSection):
    async def wake(self, record: JobRecord, *, disk_only: bool = False, rescue_within: float = 0.0) -> bool:
        """Does nothing unless it is still in the state of `record`. False while its disk is awaited."""
        asked = {"state": record.state, "disk_only": disk_only, "rescue_within": ms(rescue_within)}
        return bool(await self._run("sandboxes/wake", id=record.id, **asked))

    async def awaits_rescue(self, record: JobRecord, rescue_within: float) -> bool:
        """Whether `wake` would say so."""
        asked = {"state": record.state, "only_ask": True, "rescue_within": ms(rescue_within)}
        return not await self._run("sandboxes/wake", id=record.id, **asked)

    async def freeze_queued(self, sandbox: str) -> None:
        """Does nothing unless it starts from a snapshot, and no worker has been given it yet."""
        await self._run("sandboxes/freeze_queued", id=sandbox)

    async def extend(self, sandbox: str, lifetime: float, *, keep_unused: float | None = None) -> None:
        await self._run(
            "sandboxes/extend", id=sandbox, lifetime=ms(lifetime), keep_unused=keep_unused and ms(keep_unused)
        )

    async def mark_used(self, sandbox: str) -> None:
        await self._run("sandboxes/mark_used", id=sandbox)

    async def end_lifetimes(self) -> None:
        await self._run("jobs/end_lifetimes")

    async def go_live(self, sandbox: str, token: str, start: str) -> bool:
        return bool(await self._run("sandboxes/go_live", id=sandbox, token=token, start=start))

    async def mark_saved(self, sandbox: str, token: str, keep: float) -> bool:
        """The snapshot just published is its last, and is kept for `keep` seconds even once it is not."""
        return bool(await self._run("sandboxes/save", id=sandbox, token=token, keep=ms(keep)))

    async def mark_frozen(self, sandbox: str, token: str, *, again: bool) -> bool:
        """With `again` it is queued at once, to go on at another worker."""
        return bool(await self._run("sandboxes/save", id=sandbox, token=token, again=again))

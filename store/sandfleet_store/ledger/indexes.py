"""The indexes of a tenant's jobs, sandboxes, batches, snapshots and volumes, and of a batch's `members`."""

from typing import NamedTuple

from .connection import LedgerSection

_KINDS = {
    "jobs": "job",
    "members": "job",
    "sandboxes": "job",
    "batches": "batch",
    "snapshots": "snapshot",
    "volumes": "volume",
}


class IndexEntry(NamedTuple):
    id: str
    seq: str
    size: int  # the bytes of its record, without its spec


class RecordIndexes(LedgerSection):
    async def newest(
        self, index: str, owner: str, before: str | None, *, most: int, size: int
    ) -> tuple[list[IndexEntry], bool]:
        """Up to `most` entries, ending with the one that brings them to `size`; and whether that is all."""
        asked = {"index": index, "kind": _KINDS[index], "owner": owner, "before": before}
        reply = await self._run("accounts/read_index", most=most, bytes=size, **asked)
        return [IndexEntry(*each) for each in reply["found"]], reply["last"]

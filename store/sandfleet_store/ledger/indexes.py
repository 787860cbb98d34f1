"""The indexes of a tenant's jobs, sandboxes, batches, snapshots and volumes, and of a batch's `members`."""

from collections.abc import Sequence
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
_SIFTED_AT_ONCE = 500


class IndexedRecord(NamedTuple):
    id: str
    seq: str
    size: int  # the bytes of its record, without its spec


class Sieve(NamedTuple):
    """Cheap tests of a job's or a sandbox's record, by which Redis leaves it out."""

    states: Sequence[str] | None = None
    field: str | None = None  # that it must have
    ended_since: int | None = None
    texts: Sequence[str] | None = None  # that its summary must contain
    words: Sequence[str] | None = None  # that its id or its summary must contain, once in lower case


class IndexStep(NamedTuple):
    found: list[IndexedRecord]
    seen: int
    size: int  # of what was found, and of the fields that were searched
    cursor: str | None  # None at the end of the index


class RecordIndexes(LedgerSection):
    async def newest(
        self, index: str, owner: str, before: str | None, sieve: Sieve, *, most: int, size: int
    ) -> IndexStep:
        """Up to `most` entries, ending with the one that brings them to `size`."""
        asked = {"index": index, "kind": _KINDS[index], "owner": owner, "before": before}
        tests = {name: value for name, value in sieve._asdict().items() if value is not None}
        bounds = {"most": _SIFTED_AT_ONCE if tests else most, "most_found": most, "bytes": size}
        reply = await self._run("accounts/read_index", sieve=tests, **bounds, **asked)
        found = [IndexedRecord(*each) for each in reply["found"]]
        return IndexStep(found, reply["seen"], reply["size"], reply.get("cursor"))

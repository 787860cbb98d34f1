"""The indexes of a tenant's jobs, sandboxes, batches and snapshots, and of a batch's `members`."""

from typing import NamedTuple

from .connection import Connection

_KINDS = {"jobs": "job", "members": "job", "sandboxes": "job", "batches": "batch", "snapshots": "snapshot"}


class Entry(NamedTuple):
    id: str
    seq: str
    size: int  # the bytes of its record, without its spec


async def newest(
    connection: Connection, index: str, owner: str, before: str | None, *, most: int, size: int
) -> tuple[list[Entry], bool]:
    """Up to `most` entries, ending with the one that brings them to `size`; and whether that is all."""
    asked = {"index": index, "kind": _KINDS[index], "owner": owner, "before": before}
    reply = await connection.run("newest", most=most, bytes=size, **asked)
    return [Entry(*each) for each in reply["found"]], reply["last"]

"""Pages of what a tenant has, each bounded in entries and in bytes."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, TypeVar

from fastapi import Query
from pydantic import BaseModel

from sandfleet.errors import InvalidRequest
from sandfleet.models.units import MIB
from sandfleet.models.validation import SchemaHints
from sandfleet_store.ledger.indexes import RecordIndexes
from sandfleet_store.ledger.jobs.record import JobRecord
from sandfleet_store.ledger.storage.snapshots import SnapshotRecord

from .middleware.calls import take_turn

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)
_Label = Annotated[str, SchemaHints(pattern="=")]
Labels = Annotated[list[_Label], Query(description="`NAME=VALUE`; all must match", max_length=64)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Cursor = Annotated[str | None, Query(pattern=r"^[0-9]{1,15}$")]
NameCursor = Annotated[str, Query(max_length=128, description="The `next` of the page before")]

# One page looks at no more than this, however few match its filter.
_SCAN, _SCAN_STEP = 2000, 200
PAGE_BYTES, _STEP_BYTES = 2 * MIB, MIB // 2


def labelled(labels: list[str]) -> Callable[[JobRecord | SnapshotRecord], bool]:
    if any("=" not in pair for pair in labels):
        raise InvalidRequest("label: write each as NAME=VALUE")
    wanted = {(name, value) for name, _, value in (pair.partition("=") for pair in labels)}
    return lambda record: wanted <= record.labels.items()


async def page(
    indexes: RecordIndexes,
    owner: str,
    index: str,
    read: Callable[[list[str]], Awaitable[dict[str, T]]],
    limit: int,
    cursor: str | None,
) -> tuple[list[T], str | None]:
    """`read` gives those of some ids that belong on the page. Returns the page and the next cursor."""
    items: list[T] = []
    scanned, size, step = 0, 0, min(limit, _SCAN_STEP)
    while scanned < _SCAN and size < PAGE_BYTES:
        await take_turn()
        entries, last = await indexes.newest(index, owner, cursor, most=step, size=_STEP_BYTES)
        found = await read([entry.id for entry in entries])
        for entry in entries:
            cursor, size = entry.seq, size + entry.size
            if entry.id in found:
                items.append(found[entry.id])
            if len(items) == limit:
                return items, cursor
        if last:
            return items, None
        scanned, step = scanned + len(entries), _SCAN_STEP
    return items, cursor


async def page_of(names: Sequence[T], read: Callable[[T], Awaitable[M | None]]) -> tuple[list[M], str | None]:
    """For records that are read one by one. Returns the page, and its last name if more follow."""
    items: list[M] = []
    size = 0
    for count, name in enumerate(names, 1):
        await take_turn()
        if item := await read(name):
            items.append(item)
            size += len(item.model_dump_json())
        if (size >= PAGE_BYTES or count == _SCAN) and count < len(names):
            return items, str(name)
    return items, None

"""Pages of what a tenant has, each bounded in entries and in bytes."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, TypeVar

from fastapi import Query
from pydantic import BaseModel

from sandfleet.models.spec.units import MIB
from sandfleet_store.ledger.indexes import RecordIndexes, Sieve

from .middleware.calls import take_turn

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)
Limit = Annotated[int, Query(ge=1, le=1000)]
Cursor = Annotated[str | None, Query(pattern=r"^[0-9]{1,15}$")]
NameCursor = Annotated[str, Query(max_length=128, description="The `next` of the page before")]

# One page reads no more records than this, however few match its filter. Redis sifts ten times as many.
_SCAN, _SCAN_STEP = 2000, 200
_SIFT, _SIFT_BYTES = 20_000, 8 * MIB
_NO_SIEVE = Sieve()
PAGE_BYTES, _STEP_BYTES = 2 * MIB, MIB // 2


async def page(
    indexes: RecordIndexes,
    owner: str,
    index: str,
    read: Callable[[list[str]], Awaitable[dict[str, T]]],
    limit: int,
    cursor: str | None,
    sieve: Sieve = _NO_SIEVE,
) -> tuple[list[T], str | None]:
    """`read` gives those of some ids that belong on the page. Returns the page and the next cursor."""
    items: list[T] = []
    sifted, sifted_size, scanned, size, most = 0, 0, 0, 0, min(limit, _SCAN_STEP)
    while sifted < _SIFT and sifted_size < _SIFT_BYTES and scanned < _SCAN and size < PAGE_BYTES:
        await take_turn()
        step = await indexes.newest(index, owner, cursor, sieve, most=most, size=_STEP_BYTES)
        found = await read([entry.id for entry in step.found]) if step.found else {}
        for entry in step.found:
            size += entry.size
            if entry.id in found:
                items.append(found[entry.id])
            if len(items) == limit:
                return items, entry.seq
        if (cursor := step.cursor) is None:
            break
        sifted, sifted_size = sifted + step.seen, sifted_size + step.size
        scanned, most = scanned + len(step.found), _SCAN_STEP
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

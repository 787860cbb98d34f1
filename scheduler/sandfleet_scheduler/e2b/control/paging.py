"""Pages as E2B's SDKs read them: a token in a header, which is there only if more follows."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, TypeVar

from fastapi import Query, Response

from sandfleet import SandboxStatus, Snapshot

T = TypeVar("T", SandboxStatus, Snapshot)
Limit = Annotated[int, Query(ge=1, le=1000)]
Token = Annotated[str | None, Query(alias="nextToken", pattern=r"^[0-9]{15}-[a-z]+_[0-9a-f]{25}$")]


def _place(entry: SandboxStatus | Snapshot) -> str:
    return f"{round(entry.created_at.timestamp() * 1000):015}-{entry.id}"


async def page(
    entries: AsyncGenerator[T, None],
    limit: int,
    after: str | None,
    response: Response,
    *,
    newest_first: bool = True,
) -> list[T]:
    """`entries` come newest first. The token is a place in time, so what ends meanwhile shifts nothing."""
    found: list[T] = []
    async with aclosing(entries):
        async for entry in entries:
            if after is None or (_place(entry) < after if newest_first else _place(entry) > after):
                found.append(entry)
                found.sort(key=_place, reverse=newest_first)
                # Past the page and its millisecond, within which the native order may differ from this one.
                if newest_first and len(found) > limit and entry.created_at < found[limit - 1].created_at:
                    break
                del found[limit + 1 :]
    if len(found) > limit:
        response.headers["x-next-token"] = _place(found[limit - 1])
    return found[:limit]

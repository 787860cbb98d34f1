"""What a snapshot or a template version takes in the object store alone, and what it shares."""

import json
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import NamedTuple

from ..connection import LedgerConnection, key

_AT_ONCE = 500  # records in one script
_REMEMBERED = 50_000  # packs


class StorageCost(NamedTuple):
    exclusive_bytes: int  # which removing it alone would free
    shared_bytes: int  # which stock, or other snapshots, versions or cached steps, need too


class _Stored(NamedTuple):
    """A part or a pack. The defaults are for one that has just been collected."""

    size: int = 0
    users: int = 0
    stays: bool = False  # as stock, or for a cached step
    packs: tuple[str, ...] = ()


class CostReader:
    """For one request, in which it reads a pack once however many need it. It reads in short steps."""

    def __init__(self, connection: LedgerConnection, take_turn: Callable[[], Awaitable[None]]) -> None:
        """It calls `take_turn` before each step."""
        self._connection, self._take_turn = connection, take_turn
        self._packs: dict[str, _Stored] = {}

    async def of(self, snapshot: str) -> StorageCost:
        listed = await self._connection.call("HGET", key("snapshot", snapshot), "parts")
        parts = list((await self._read(json.loads(listed or "[]"))).values())
        if len(self._packs) > _REMEMBERED:
            self._packs.clear()
        self._packs |= await self._read({name for part in parts for name in part.packs} - self._packs.keys())
        return _cost(parts, self._packs)

    async def _read(self, names: Iterable[str]) -> dict[str, _Stored]:
        asked, found = list(names), list[_Stored]()
        while some := asked[len(found) : len(found) + _AT_ONCE]:
            await self._take_turn()
            replies = await self._connection.run("parts/read_users", names=some)
            found += (_parse(*reply) if reply else _Stored() for reply in replies)
        return dict(zip(asked, found, strict=True))


def _parse(size: str, users: str, stays: bool, packs: str | None) -> _Stored:
    return _Stored(int(size), int(users), stays, tuple(json.loads(packs)) if packs else ())


def _cost(parts: list[_Stored], packs: Mapping[str, _Stored]) -> StorageCost:
    """A pack's users are parts, so it is freed if all of those are."""
    own = [part for part in parts if part.users == 1 and not part.stays]
    let_go = Counter(name for part in own for name in part.packs)
    freed = [pack for name, count in let_go.items() if (pack := packs[name]).users == count]
    needed = [packs[name] for name in {name for part in parts for name in part.packs}]
    exclusive = sum(each.size for each in own + freed if not each.stays)
    return StorageCost(exclusive, sum(each.size for each in parts + needed) - exclusive)

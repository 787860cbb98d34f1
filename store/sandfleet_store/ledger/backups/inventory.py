"""Reads the records that refer to stored bytes, for `verify`. Unlike other reads, this renews none."""

import json
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from ..connection import LedgerSection, key
from .copy import scan_keys

_AT_ONCE = 500


class StoredPart(NamedTuple):
    object: str
    size: int
    packs: Sequence[str]
    is_marked: bool  # as missing or damaged


class StoredUpload(NamedTuple):
    object: str
    size: int
    is_marked: bool


class Inventory(LedgerSection):
    async def members(self, index: str, tenant: str) -> AsyncIterator[list[str]]:
        """Of a tenant's `jobs`, `sandboxes`, `snapshots`, `volumes` or `archives`. One may come twice."""
        cursor = None
        while cursor != 0:
            with self._connection.redis() as redis:
                cursor, found = await redis.zscan(key(index, tenant), cursor or 0, count=_AT_ONCE)
            yield [member.decode() for member, _ in found]

    async def named(self, kind: str) -> AsyncIterator[list[str]]:
        """What follows the kind in the keys of all records of it."""
        async for names in scan_keys(self._connection, key(kind, "*")):
            yield [name.decode().removeprefix(key(kind, "")) for name in names]

    async def parts_of(self, snapshot: str) -> list[str] | None:
        """Also of a template's or a volume's version."""
        found = await self._call("HGET", key("snapshot", snapshot), "parts")
        return list(json.loads(found)) if found else None

    async def part(self, name: str) -> StoredPart | None:
        fields = "object", "size", "packs", "damaged"
        stored, size, packs, mark = await self._call("HMGET", key("part", name), *fields)
        return StoredPart(stored, int(size), list(json.loads(packs or "[]")), bool(mark)) if stored else None

    async def held_by(self, job: str) -> list[str]:
        """The snapshots and versions that an unfinished job or sandbox needs."""
        fields = "finished", "source", "resume", "initial", "versions", "mounted"
        finished, *snapshots, templates, volumes = await self._call("HMGET", key("job", job), *fields)
        versions = [each for text in (templates, volumes) for each in dict(json.loads(text or "{}")).values()]
        return [] if finished else list(filter(None, dict.fromkeys((*snapshots, *versions))))

    async def upload(self, tenant: str, sha256: str) -> StoredUpload | None:
        fields = "object", "size", "damaged"
        stored, size, mark = await self._call("HMGET", key("upload", tenant, sha256), *fields)
        return StoredUpload(stored, int(size), bool(mark)) if stored else None

    async def shared_builds(self) -> dict[str, tuple[str, list[str]]]:
        """The key and parts of each by its id, except those known to be damaged, which are built again."""
        builds = map(json.loads, (await self._connection.hash("shared_builds")).values())
        return {each["id"]: (each["key"], list(each["parts"])) for each in builds if not each.get("damaged")}

    async def has_archive(self, tenant: str, name: str) -> bool:
        return await self._call("ZSCORE", key("archives", tenant), name) is not None

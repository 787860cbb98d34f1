"""Puts a copy of a ledger into an empty Redis. Until it is whole, no server or worker can use it."""

import secrets
from collections.abc import Iterable, Mapping, Sequence

from sandfleet.errors import Conflict

from ..connection import FORMAT, RESTORING, LedgerSection, key, ms
from .copy import Command, scan_keys

_WORDS, _BYTES = 4000, 4 << 20  # of one script
_MARKERS = (key("format").encode(), key("copying").encode())


class Restores(LedgerSection):
    async def was_interrupted(self) -> bool:
        """Raises Conflict unless this Redis has no ledger, or half of a restored one. Other keys may stay."""
        if await self._call("GET", key("format")) == RESTORING:
            return True
        async for _ in scan_keys(self._connection, key("*")):
            raise self._not_empty()
        return False

    async def begin(self) -> None:
        """From here on only this connection can change the ledger. It takes over from any other restore."""
        restore = secrets.token_hex(8)
        if not await self._run("restores/begin", id=restore, format=RESTORING, takes_over=True):
            raise self._not_empty()
        self._connection.restore = restore
        async for names in scan_keys(self._connection, key("*")):
            await self.write([(b"UNLINK", name) for name in names if name not in _MARKERS])

    async def write(self, commands: Iterable[Command]) -> None:
        some: list[Command] = []
        words = size = 0
        for command in commands:
            some.append(command)
            words, size = words + len(command), size + sum(map(len, command))
            if words > _WORDS or size > _BYTES:
                await self._connection.write(*some)
                some, words, size = [], 0, 0
        await self._connection.write(*some)

    async def end_runs(self, tenants: Sequence[str]) -> None:
        """Whatever ran at the backup's instant has lost its worker, even if that is still there."""
        await self._repeat("restores/end_lease")
        for tenant in tenants:
            async for _ in self._scan("restores/pin_sandboxes", tenant=tenant):
                pass

    async def rename_open_segments(self, tenant: str) -> None:
        """Of usage. A newer backup may list them as they were stored since, with other rows."""
        listed, opened = key("usage_segments", tenant), key("usage_open", tenant)
        segments, now = await self._call("LRANGE", listed, 0, -1), await self._connection.now()
        for day, entry in (await self._call("HGETALL", opened)).items():
            old, size = entry.split()
            new = f"{day}-{now}-{old.rpartition('-')[2]}"
            await self._connection.write(
                ("RENAME", key("usage_rows", tenant, old), key("usage_rows", tenant, new)),
                ("LSET", listed, segments.index(old), new),
                ("HSET", opened, day, f"{new} {size}"),
            )

    async def finish(self, backup: int, kept: Mapping[int, int]) -> None:
        """`kept` has until when each backup is kept."""
        if (newest := max(kept, default=0)) > backup:
            await self._repeat("restores/lift_deferred", newest=str(newest))
        await self._run("restores/finish", backup=str(backup), backups=dict(kept), format=str(FORMAT))
        self._connection.restore = None

    async def all(self) -> list[tuple[int, int]]:
        """For each restore that this ledger went through: the instant of its backup, and its own time."""
        flat = await self._call("ZRANGE", key("restores"), 0, -1, "WITHSCORES")
        return list(zip(map(int, flat[::2]), map(int, flat[1::2]), strict=True))

    async def is_unswept(self) -> bool:
        """Whether the store may have objects that were written after the backup, and that nothing knows."""
        return bool(await self._call("EXISTS", key("unswept")))

    async def mark_swept(self) -> None:
        await self._call("DEL", key("unswept"))

    async def discard(self, name: str, after: float) -> None:
        """Make such an object, or prefix, garbage after that many seconds."""
        await self._call("ZADD", key("garbage"), "NX", await self._connection.now() + ms(after), name)

    def _not_empty(self) -> Conflict:
        return Conflict(
            f"Redis at {self._connection.name} holds a ledger already, and a restore replaces none. "
            "Stop all servers and workers, which start one in an empty Redis, "
            "and use another database or delete the keys `sf:*` of this one"
        )

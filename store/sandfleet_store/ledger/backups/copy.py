"""Reads the ledger as it was at one instant, while the fleet goes on changing it.

It scans all keys, and meanwhile every write saves what it replaces (`lua/lib/undo.lua`). Then it reads what
was saved. The copy is a list of plain commands that rebuild the keys as they were scanned, and then undo the
changes. So this needs no SYNC, BGSAVE or DUMP, takes no other keys, and suits every version of Redis.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from redis import exceptions

from sandfleet.errors import Conflict, HostError, Unavailable

from ...runtime.aio import background
from ...runtime.retries import repeat_forever
from ..connection import LedgerConnection, LedgerSection, key, ms

Command = Sequence[bytes]
COMMANDS = frozenset(
    {b"DEL", b"HDEL", b"HSET", b"PEXPIREAT", b"RPUSH", b"SADD", b"SET", b"SREM", b"ZADD", b"ZREM"}
)
MOST_BACKUPS = 1000

LAPSES_AFTER = 60.0  # without a renewal, as when its process was killed
_RENEW_EVERY = 5.0
_KEYS, _MEMBERS = 100, 500  # in one request
_OLD_RELEASE_WITHIN = 10.0
_NOT_COPIED = (key("undo").encode(), key("copying").encode())
_ADD = {b"hash": b"HSET", b"set": b"SADD", b"zset": b"ZADD", b"list": b"RPUSH", b"string": b"SET"}
_REMOVE = {b"hash": b"HDEL", b"set": b"SREM", b"zset": b"ZREM"}
_SCAN = {b"hash": "HSCAN", b"set": "SSCAN", b"zset": "ZSCAN"}
_LAPSED = (
    "the backup was given up: Redis ran out of memory for the changes that it saves meanwhile, "
    f"or this command stalled for {LAPSES_AFTER:g} s. The fleet is unharmed; run it again"
)


class LedgerCopy(LedgerSection):
    id = 0
    keys: Sequence[str] = ()  # the fingerprints of the fleet keys that open it
    _server: str | None = None

    async def begin(self) -> None:
        await self._refuse_old_release(0)
        self._server, self._began = await self._server_id(), time.monotonic()
        while True:
            reply = await self._run("backups/begin", most=MOST_BACKUPS, within=ms(LAPSES_AFTER))
            if reply.get("refused") != "leftovers":
                break
            await self._repeat("backups/clear_undo")
        if "refused" in reply:
            raise _refusal(reply, self._connection.name)
        self.id, self.keys = reply["id"], list(reply["keys"])

    async def renew(self, phase: str | None = None) -> None:
        if not await self._run("backups/renew", id=str(self.id), phase=phase, within=ms(LAPSES_AFTER)):
            raise HostError(_LAPSED)

    async def commands(self) -> AsyncGenerator[list[Command], None]:
        """A few at a time. They are a true copy only if this comes to its end."""
        async for names in scan_keys(self._connection, key("*")):
            wanted = [name for name in names if not name.startswith(_NOT_COPIED)]
            async for commands in self._read(
                {name: name for name in wanted if name != key("format").encode()}
            ):
                yield commands
        await self.renew("read")
        async for changed in self._pages(key("undo")):
            whole = (name for name, state in changed.items() if state.endswith(b" whole"))
            async for commands in self._read({name: _saved("whole", name) for name in whole}):
                yield commands
            for name, state in changed.items():
                if kind := state.partition(b" ")[0]:
                    async for members in self._pages(_saved("members", name)):
                        yield list(_undo(name, kind, members))
        await self.renew()
        if await self._server_id() != self._server:
            raise Unavailable("Redis restarted or failed over during the backup; run it again")
        await self._refuse_old_release(time.monotonic() - self._began)

    async def _read(self, sources: Mapping[bytes, bytes]) -> AsyncIterator[list[Command]]:
        """Rebuild each key from its source. One that changes its type meanwhile has been saved whole."""
        with self._connection.redis() as redis:
            asking = redis.pipeline(transaction=False)
            for source in sources.values():
                asking.type(source).execute_command("PEXPIRETIME", source)
            replies = await asking.execute()
        facts = dict(zip(sources, zip(replies[::2], replies[1::2], strict=True), strict=True))
        yield [(b"DEL", name) for name in sources]
        cursors = {name: 0 for name, (kind, _) in facts.items() if kind != b"none"}
        while cursors:
            with self._connection.redis() as redis:
                asking = redis.pipeline(transaction=False)
                for name, cursor in cursors.items():
                    asking.execute_command(*_request(sources[name], facts[name][0], cursor))
                replies = await asking.execute(raise_on_error=False)
                for reply in replies:
                    if isinstance(reply, Exception) and "WRONGTYPE" not in str(reply):
                        raise reply
            commands: list[Command] = []
            for (name, cursor), reply in zip(list(cursors.items()), replies, strict=True):
                kind, expires = facts[name]
                cursors[name], words = (0, []) if isinstance(reply, Exception) else _page(kind, cursor, reply)
                commands += _in_pieces(_ADD[kind], name, words)
                if expires >= 0:  # each time, as a key whose time has passed is deleted at once
                    commands.append((b"PEXPIREAT", name, b"%d" % expires))
            yield commands
            cursors = {name: cursor for name, cursor in cursors.items() if cursor}

    async def _pages(self, name: str | bytes) -> AsyncIterator[dict[bytes, bytes]]:
        cursor = None
        while cursor != 0:
            with self._connection.redis() as redis:
                cursor, fields = await redis.hscan(name, cursor or 0, count=_KEYS)
            yield fields

    async def _server_id(self) -> str | None:
        """A scan cannot go on in another process, and a replica may lack what was saved."""
        with self._connection.redis() as redis, suppress(exceptions.ResponseError):
            return str((await redis.info("server")).get("run_id"))
        return None

    async def _refuse_old_release(self, seconds: float) -> None:
        if old := await self._run("backups/find_old_release", within=ms(seconds + _OLD_RELEASE_WITHIN)):
            raise Conflict(
                f"{old} runs release 0.1.0, which can neither be backed up while it runs nor keep what "
                f"a backup needs; upgrade or stop it, and run this again after {_OLD_RELEASE_WITHIN:g} s"
            )


@asynccontextmanager
async def copying(connection: LedgerConnection) -> AsyncIterator[LedgerCopy]:
    """Nothing that the copy refers to is deleted during the block. `Backups.keep` must end it."""
    await (copy := LedgerCopy(connection)).begin()

    async def renew() -> None:
        await asyncio.sleep(_RENEW_EVERY)
        with suppress(HostError):  # whoever takes the backup finds that out
            await copy.renew()

    async with background(repeat_forever("renewing a backup", renew, longest_pause=_RENEW_EVERY)):
        yield copy


async def scan_keys(connection: LedgerConnection, pattern: str) -> AsyncIterator[list[bytes]]:
    """A key may come twice."""
    cursor = None
    while cursor != 0:
        with connection.redis() as redis:
            cursor, names = await redis.scan(cursor or 0, match=pattern, count=10 * _KEYS)
        for start in range(0, len(names), _KEYS):
            yield names[start : start + _KEYS]


def _saved(what: str, name: bytes) -> bytes:
    return key("undo", what, "").encode() + name


def _request(name: bytes, kind: bytes, cursor: int) -> tuple[Any, ...]:
    if kind not in _ADD:
        raise HostError(f"the key {name!r} is a {kind.decode()}, which no ledger has; remove it from Redis")
    if kind in _SCAN:
        return _SCAN[kind], name, cursor, "COUNT", _MEMBERS
    return ("LRANGE", name, cursor, cursor + _MEMBERS - 1) if kind == b"list" else ("GET", name)


def _page(kind: bytes, cursor: int, reply: Any) -> tuple[int, list[bytes]]:
    """The next cursor, and the words that add these members."""
    if kind == b"string":
        return 0, [] if reply is None else [reply]
    if kind == b"list":
        return cursor + _MEMBERS if len(reply) == _MEMBERS else 0, reply
    cursor, members = reply
    if kind == b"zset":
        return cursor, [word for member, score in members for word in (repr(score).encode(), member)]
    return cursor, [word for pair in members.items() for word in pair] if kind == b"hash" else members


def _in_pieces(command: bytes, name: bytes, words: Sequence[bytes]) -> Iterator[Command]:
    """A script can pass on only some thousand words, and COUNT is only a hint."""
    for start in range(0, len(words), 2 * _MEMBERS):
        yield command, name, *words[start : start + 2 * _MEMBERS]


def _undo(name: bytes, kind: bytes, members: Mapping[bytes, bytes]) -> Iterator[Command]:
    yield from _in_pieces(_REMOVE[kind], name, [member for member, old in members.items() if old == b"-"])
    words: list[bytes] = []
    for member, old in members.items():
        if old != b"-":
            words += {b"hash": (member, old[1:]), b"zset": (old[1:], member), b"set": (member,)}[kind]
    yield from _in_pieces(_ADD[kind], name, words)


def _refusal(reply: Mapping[str, str], redis: str) -> Exception:
    if reply["refused"] == "busy":
        return Conflict(
            f"another backup is being taken; wait for it, or for {LAPSES_AFTER:g} s if it was killed"
        )
    if reply["refused"] == "full":
        return Conflict(
            f"the fleet keeps {MOST_BACKUPS} backups, which is the limit; "
            "release some with `sandfleet backup --release ID`, and use a shorter --keep"
        )
    return HostError(f"Redis at {redis} refuses the command COPY, which a backup needs: {reply['cause']}")

"""Running the ledger's scripts on Redis, and naming what is wrong when that fails."""

import asyncio
import json
import math
import secrets
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from redis import exceptions

from sandfleet.errors import HostError, Unavailable

from ..runtime import redis_url
from . import scripts

FORMAT = 1
RESTORING = "restoring"  # in the place of the format, until all of a restored ledger is there
# Redis is there, but cannot take a write for now: no memory, no disk, a long script, too few replicas.
_REFUSALS = ("OOM", "maxmemory", "MISCONF", "BUSY", "NOREPLICAS", "READONLY", "UNBLOCKED", "RESTORING")
# These go through a script, as every write must for a backup to be of one instant.
_WRITES = frozenset(
    {"DEL", "HDEL", "HINCRBY", "HSET", "SADD", "SET", "SREM", "ZADD", "ZREM", "ZREMRANGEBYSCORE"}
)
_REPLICA_WAIT_MS = 1500
_MOST_LAG = 2  # seconds since a replica's last report, which it sends every second
_COUNT_REPLICAS_EVERY = 1.0


class LoginRefused(Unavailable):
    """Waiting will not help at start, though a running fleet retries while a password is being changed."""


def key(*parts: object) -> str:
    return ":".join(("sf", *map(str, parts)))


def ms(seconds: float) -> int:
    return round(seconds * 1000)


def new_id(kind: str) -> str:
    return f"{kind}_{ms(time.time()):011x}{secrets.token_hex(7)}"


def datetime_of(milliseconds: str | float) -> datetime:
    return datetime.fromtimestamp(float(milliseconds) / 1000, UTC)


def decoded(reply: Any) -> Any:
    if isinstance(reply, dict):
        return {name.decode(): value.decode() for name, value in reply.items()}
    if isinstance(reply, list | set):
        return [decoded(each) for each in reply]
    return reply.decode() if isinstance(reply, bytes) else reply


def _arguments(arguments: dict[str, Any]) -> str:
    # JSON's null would be true in Lua.
    return json.dumps({name: value for name, value in arguments.items() if value is not None})


class LedgerConnection:
    def __init__(self, url: str, timeout: float) -> None:
        self.name = redis_url.redact(url)
        self._redis: Any = redis_url.connect(url, timeout=timeout)
        self._in_step, self._count_again_at = 0, 0.0
        self.restore: str | None = None  # the id of the restore that this is for. Only that one may write

    @contextmanager
    def redis(self) -> Iterator[Any]:
        """The client, with its failures turned into `Unavailable`."""
        task = asyncio.current_task()
        cancels = task.cancelling() if task else 0
        try:
            yield self._redis
        except exceptions.AuthenticationError as error:
            raise LoginRefused(f"Redis at {self.name} refused the login: {error}") from None
        except redis_url.OUTAGE as error:
            raise Unavailable(f"Redis at {self.name} is unreachable: {error}") from None
        except exceptions.ResponseError as error:
            if any(refusal in str(error) for refusal in _REFUSALS):
                raise Unavailable(f"Redis at {self.name} refuses to write: {error}") from None
            raise
        # The client sends with `wait_for`, which under Python 3.11 drops a cancel that meets its end.
        if task and task.cancelling() > cancels:
            raise asyncio.CancelledError

    async def run(self, script: str, /, *blobs: str | bytes, **arguments: Any) -> Any:
        text, sha1 = scripts.build(script)
        arguments["restore"] = self.restore
        with self.redis() as redis:
            try:
                reply = await redis.evalsha(sha1, 0, _arguments(arguments), *blobs)
            except exceptions.NoScriptError:
                reply = await redis.eval(text, 0, _arguments(arguments), *blobs)
        return reply and json.loads(reply)

    async def run_replicated(
        self, replicas: int | None, script: str, /, *blobs: str, **arguments: Any
    ) -> Any:
        """Like `run`, but return only once that many replicas have the change. None: all that are in step."""
        if replicas is None:
            replicas = await self._replicas_in_step()
        if not replicas:
            return await self.run(script, *blobs, **arguments)
        text, sha1 = scripts.build(script)

        async def send(command: str, body: str) -> Any:
            # WAIT covers only the writes of its own connection, hence the pipeline.
            pipeline = redis.pipeline(transaction=False)
            pipeline.execute_command(command, body, 0, _arguments(arguments), *blobs)
            return await pipeline.wait(replicas, _REPLICA_WAIT_MS).execute()

        with self.redis() as redis:
            try:
                reply, acknowledged = await send("EVALSHA", sha1)
            except exceptions.NoScriptError:
                reply, acknowledged = await send("EVAL", text)
        if acknowledged < replicas:
            raise Unavailable(
                f"only {acknowledged} of {replicas} Redis replicas have the job, which may still run; "
                "repeat the request with the same idempotency key"
            )
        return reply and json.loads(reply)

    async def call(self, *command: str | float) -> Any:
        """Send one command, and return its reply with all bytes decoded."""
        if command[0] in _WRITES:
            return (await self.write(command))[0]
        with self.redis() as redis:
            return decoded(await redis.execute_command(*command))

    async def write(self, *commands: Sequence[Any]) -> list[Any]:
        """Run plain commands as one change, and return their replies."""
        words = (word for command in commands for word in command)
        return list(await self.run("backups/write", *words, sizes=list(map(len, commands))))

    async def hash(self, *parts: object) -> dict[str, str]:
        return dict(await self.call("HGETALL", key(*parts)))

    async def now(self) -> int:
        """In milliseconds, on the ledger's clock."""
        seconds, microseconds = await self.call("TIME")
        return int(seconds * 1000 + microseconds // 1000)

    async def check_format(self) -> None:
        # Read first: a full Redis refuses any SET, and only a running server can make room in it.
        if not await self.call("EXISTS", key("format")):
            await self.call("SETNX", key("format"), FORMAT)
        found = await self.call("GET", key("format"))
        if found == RESTORING:
            raise HostError(
                f"Redis at {self.name} holds only a part of a ledger; "
                "wait for `sandfleet restore`, or run it again if it was interrupted"
            )
        if found != str(FORMAT):
            raise HostError(
                f"Redis at {self.name} holds a ledger of format {found}, and this version of Sandfleet "
                f"reads format {FORMAT}; upgrade Sandfleet here"
            )

    async def check_channels(self) -> None:
        """A new user of Redis may use no channel, and a script that is refused one stops half done."""
        with self.redis() as redis:
            try:
                for channel in ("events", "nudges:"):
                    await redis.publish(key(channel), "")
            except exceptions.NoPermissionError:
                raise HostError(
                    f"Redis at {self.name} does not let this user publish; add `&sf:*` to its ACL rules"
                ) from None

    async def servers(self) -> list[str]:
        """`HOST:PORT` of the master that the sentinels name, and of its replicas. The URL names neither."""
        replicas = [(each["ip"], each["port"]) for each in await self._replicas()]
        master = getattr(self._redis.connection_pool, "master_address", None)
        return [redis_url.address(each) for each in (master, *replicas) if each]

    async def _replicas(self) -> list[dict[str, Any]]:
        with self.redis() as redis:
            try:
                info = await redis.info("replication")
            except exceptions.ResponseError:  # this user may not ask
                return []
        return [each for each in info.values() if isinstance(each, dict) and "ip" in each]

    async def _replicas_in_step(self) -> int:
        """One that has stalled or is still loading is left out, or it would stop every submit."""
        if time.monotonic() >= self._count_again_at:
            online = [each for each in await self._replicas() if each.get("state") == "online"]
            self._in_step = sum(each.get("lag", 0) <= _MOST_LAG for each in online)
            self._count_again_at = time.monotonic() + _COUNT_REPLICAS_EVERY
        return self._in_step

    async def close(self) -> None:
        await self._redis.aclose()


class LedgerSection:
    """The calls about one subject."""

    def __init__(self, connection: LedgerConnection) -> None:
        self._connection, self._run, self._call = connection, connection.run, connection.call

    async def _repeat(self, script: str, steps: float = math.inf, /, **arguments: Any) -> None:
        """For a script that does a bounded part of its work, and returns whether there may be more."""
        while steps > 0 and await self._run(script, **arguments):
            steps -= 1

    async def _scan(self, script: str, /, **arguments: Any) -> AsyncGenerator[dict[str, Any], None]:
        """Yield each reply of a script that takes and returns the `cursor` of a scan, or false to stay."""
        cursor = None
        while cursor != "0":
            yield (step := await self._run(script, cursor=cursor or "0", **arguments))
            cursor = step["cursor"] or cursor

"""Pools of connections to Redis that survive its restarts and failovers."""

import select
import weakref
from collections.abc import Callable
from typing import Any

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Connection, SSLConnection, UnixDomainSocketConnection
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.sentinel import SentinelConnectionPool

# Redis is unavailable for now. "Loading" and "no master found" are kinds of ConnectionError. So is
# AuthenticationError: catch that first where a wrong password should end the waiting.
OUTAGE: tuple[type[Exception], ...] = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.MasterDownError,
)


def read_hello(reply: list[Any]) -> dict[str, str]:
    """The text fields of an answer to HELLO, such as `version`, `mode` and `role`."""
    pairs = zip(reply[::2], reply[1::2], strict=True)
    return {name.decode(): value.decode() for name, value in pairs if isinstance(value, bytes)}


async def connect_to_master(connection: AbstractConnection) -> None:
    """Log in, and refuse a replica: during a failover, the master's address may still lead to one."""
    await connection.on_connect()
    await connection.send_command("HELLO", 2)  # unlike ROLE and INFO, every user may send it
    if read_hello(await connection.read_response()).get("role") == "replica":
        if isinstance(connection, _NoticesDemotion):
            connection.on_demotion()
        raise exceptions.ConnectionError("it is a replica, and Sandfleet needs the master")


class RedisPool(BlockingConnectionPool):
    """Replaces a dead connection before a command is written to it, since no command is ever sent twice."""

    async def ensure_connection(self, connection: AbstractConnection) -> None:
        if _hung_up(connection):
            await connection.disconnect(nowait=True)
        elif connection.is_connected:
            try:
                await connection.check_health()  # type: ignore[no-untyped-call]
            except OUTAGE:
                await connection.disconnect(nowait=True)
        await super().ensure_connection(connection)


class SentinelPool(SentinelConnectionPool, RedisPool):  # type: ignore[misc]
    """Connections to whichever server the sentinels call the master."""

    async def aclose(self) -> None:
        try:
            await super().aclose()
        finally:
            await self.sentinel_manager.aclose()


class _NoticesDemotion(AbstractConnection):
    on_demotion: Callable[[], None]

    async def read_response(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return await super().read_response(*args, **kwargs)
        except (exceptions.ReadOnlyError, exceptions.MasterDownError):
            self.on_demotion()
            raise


class TcpConnection(_NoticesDemotion, Connection):
    pass


class TlsConnection(_NoticesDemotion, SSLConnection):
    pass


class UnixConnection(_NoticesDemotion, UnixDomainSocketConnection):
    pass


class AddressPool(RedisPool):
    """Connections to an address that a failover may move, by DNS or a proxy, while the old server stays up.

    When one of them learns that its server is now a replica, all are closed. Those that only read or
    subscribe would never learn it themselves.
    """

    def __init__(self, connection_class: type[_NoticesDemotion], **options: Any) -> None:
        super().__init__(connection_class=connection_class, **options)
        self._made: weakref.WeakSet[AbstractConnection] = weakref.WeakSet()

    def make_connection(self) -> AbstractConnection:
        connection: _NoticesDemotion = super().make_connection()  # type: ignore[no-untyped-call]
        connection.on_demotion = self._hang_up
        self._made.add(connection)
        return connection

    def _hang_up(self) -> None:
        # Not `disconnect`, which would take the parser from under a task that is reading.
        for connection in self._made:
            if connection._writer:
                connection._writer.transport.abort()


def _hung_up(connection: AbstractConnection) -> bool:
    # redis-py only sees a close that the event loop has already handled, so ask the kernel.
    writer = connection._writer
    if writer is None:
        return False
    if writer.is_closing():
        return True
    poll = select.poll()
    poll.register(writer.get_extra_info("socket").fileno(), select.POLLRDHUP)
    return bool(poll.poll(0))

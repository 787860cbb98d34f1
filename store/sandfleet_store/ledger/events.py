"""Wake-ups from the ledger. They can be lost, so they carry no facts: a woken task reads the ledger."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from sandfleet.errors import Unavailable

from .connection import LedgerConnection, key

_QUIET = 5.0


class Watch:
    def __init__(self) -> None:
        self._woken = asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    async def wait(self, timeout: float) -> None:
        """Return at the first wake-up since the last call, or after `timeout`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._woken.wait()
        self._woken.clear()


class Notifications:
    """One subscription, shared by all the tasks of a process."""

    def __init__(self, connection: LedgerConnection, channel: str) -> None:
        self._connection, self._channel = connection, key(channel)
        self._watches: dict[str, set[Watch]] = {}

    @contextmanager
    def watch(self, topics: Iterable[str]) -> Iterator[Watch]:
        """Enter before reading the ledger, so that no change falls between the read and the wait."""
        watch, names = Watch(), set(topics)
        for topic in names:
            self._watches.setdefault(topic, set()).add(watch)
        try:
            yield watch
        finally:
            for topic in names:
                self._watches[topic].remove(watch)
                if not self._watches[topic]:
                    del self._watches[topic]

    def wake(self, *topics: str) -> None:
        for topic in topics:
            for watch in self._watches.get(topic, ()):
                watch.wake()

    def wake_all(self) -> None:
        self.wake(*self._watches)

    async def listen(self) -> None:
        """Run until cancelled."""
        while True:
            with suppress(Unavailable):
                await self._subscribe()
            await asyncio.sleep(0.2)

    async def _subscribe(self) -> None:
        with self._connection.redis() as redis:
            async with redis.pubsub() as subscription:
                await subscription.subscribe(self._channel)
                pinged = False
                while (message := await subscription.get_message(timeout=_QUIET)) or not pinged:
                    pinged = message is None
                    if message is None:
                        await subscription.ping()  # a master that has hung looks just like a quiet one
                    elif message["type"] == "message":
                        self.wake(message["data"].decode())
                    elif message["type"] == "subscribe":
                        self.wake_all()  # anything may have happened while we were away

"""A client's TCP connection to a port of the guest."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ...guest import GuestConnection, GuestError
from .inbox import Inbox
from .notifier import ChangeNotifier
from .outbox import Outbox
from .state import InboxState, OutboxState

READER = "peer"
_ABANDONED_AFTER = 120.0
_FLUSH = 10.0


class Tunnel:
    """It outlasts a server's restart. A freeze ends it."""

    def __init__(self, connection: GuestConnection) -> None:
        self.inbox, self.outbox = Inbox(InboxState()), Outbox(OutboxState())
        self.outbox.hold(READER, 0, math.inf)
        self.failure: str | None = None
        self._connection = connection
        self._users = self._uses = 0
        self._closed = False
        self._change = ChangeNotifier()

    @contextmanager
    def used(self) -> Iterator[None]:
        self._users += 1
        self._uses += 1
        try:
            yield
        finally:
            self._users -= 1

    def close(self) -> None:
        self._closed = True
        self._change.announce()

    async def run(self) -> None:
        """Return when its client has closed it, or is gone."""
        with closing(self._connection):
            async with asyncio.TaskGroup() as group:
                tasks = [
                    group.create_task(self.inbox.feed(self._connection)),
                    group.create_task(self._collect()),
                ]
                seen = -1
                while not self._closed and (self._users or self._uses != seen):
                    seen = self._uses
                    await self._change.until(lambda: self._closed, _ABANDONED_AFTER / 2)
                await self.inbox.flushed(_FLUSH)
                for task in tasks:
                    task.cancel()
        self.inbox.abandon()
        self.outbox.finish()

    async def _collect(self) -> None:
        try:
            async for data in self._connection.output():
                self.outbox.append(1, data)
                await self.outbox.room()
        except GuestError as error:
            self.failure = str(error)
        self.outbox.finish()

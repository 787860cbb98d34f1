"""Interrupts an operation just before or just after one of its calls to the ledger or the object store."""

import asyncio
import contextvars
import functools

from sandfleet.errors import Unavailable
from sandfleet_store.ledger.connection import LedgerConnection
from sandfleet_store.objects import ObjectStore

_current = contextvars.ContextVar("operation", default=None)
_CALLS = {
    LedgerConnection: ("run", "call"),
    ObjectStore: ("put_bytes", "put_file", "get_bytes", "read_range", "delete"),
}


def allow_interruptions(monkeypatch):
    """For the ledgers that are made from now on."""

    def wrap(call):
        @functools.wraps(call)
        async def wrapped(*arguments, **options):
            if not (operation := _current.get()):
                return await call(*arguments, **options)
            await operation.pass_point()
            result = await call(*arguments, **options)
            await operation.pass_point()
            return result

        return wrapped

    for owner, names in _CALLS.items():
        for name in names:
            monkeypatch.setattr(owner, name, wrap(getattr(owner, name)))


class Interrupted:
    """`plan` has, by the number of a point: "kill", "outage", or a coroutine function to run there.

    An outage at the point after a call is a lost reply.
    """

    def __init__(self, plan):
        self._plan, self._passed, self._task = plan, 0, None
        self.killed, self.met = False, []

    async def run(self, coroutine):
        (context := contextvars.copy_context()).run(_current.set, self)
        self._task = asyncio.create_task(coroutine, context=context)
        await asyncio.wait([self._task])
        if not self.killed:
            self._task.result()

    async def pass_point(self):
        self._passed += 1
        event = None if self.killed else self._plan.get(self._passed)
        if event:
            self.met.append(event if isinstance(event, str) else event.__name__)
        if event == "kill":
            self.killed = True
            self._task.cancel()
        elif event == "outage":
            raise Unavailable("the connection broke")
        elif event:
            await asyncio.create_task(event(), context=contextvars.Context())
        if self.killed:  # so that no clean-up reaches the ledger or the store
            raise asyncio.CancelledError


async def until_through(call, *arguments, **options):
    while True:
        try:
            return await call(*arguments, **options)
        except Unavailable:
            pass

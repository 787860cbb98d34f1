"""One request in progress: how it counts against its tenant's limits, its turns, and its timeouts."""

import asyncio
import time
from contextvars import ContextVar

from starlette.types import Message, Receive, Send

from sandfleet.errors import InvalidRequest, Unavailable
from sandfleet_store.ledger.events import Watch

from .client_connections import ClientConnection
from .tenant_limits import CallKind, TenantLoad
from .turns import Turn

# The more waits a tenant has, the less often each reads the ledger without a notification.
_RAREST_RECHECK, _RECHECKS_A_SECOND = 15.0, 50
_SLOWEST_BODY = 1024  # bytes a second
_PIECE = 256 * 1024
# Each of these keeps a few MiB in memory.
_MOST_SLOW_READERS, _SLOW_AFTER = 128, 1.0

current: ContextVar["HttpCall"] = ContextVar("call")


async def take_turn() -> None:
    """Between the parts of a long piece of work, let other tenants go first."""
    if call := current.get(None):
        await call.turn.take()


class ClientGone(Unavailable):
    """The client has gone, so nobody waits for the answer."""


class BodyStalled(InvalidRequest):
    """The answer closes the connection, on which the rest of the body might still arrive."""


class HttpCall:
    def __init__(
        self,
        load: TenantLoad,
        connection: ClientConnection,
        receive: Receive,
        send: Send,
        timeout: float,
        *,
        urgent: bool,
        has_body: bool,
    ) -> None:
        self.load, self.turn = load, Turn(load.account, urgent=urgent)
        self._connection, self._receive, self._send = connection, receive, send
        self._timeout = self._time_for_body = timeout
        self._in_body = has_body
        self._kind: CallKind = "request"
        self._places = 0

    @property
    def gone(self) -> bool:
        """Whether the client has hung up."""
        return self._connection.gone

    def admit(self, load: TenantLoad) -> None:
        """Count it as a request of that tenant, or raise `RateLimited`."""
        self.end()
        self.load, self.turn.account = load, load.account
        if not self.turn.urgent:
            load.count_request()
        load.check_room("request", urgent=self.turn.urgent)
        self._occupy("request", 1)
        if load.tenant:
            self._connection.assign(load.tenant)

    def hold(self, kind: CallKind, places: int = 1) -> None:
        """It is going to stay open. Raises `RateLimited` if its tenant has too many such calls."""
        if kind != self._kind and self._kind != "stream":
            self.load.check_room(kind)
            self._occupy(kind, places)

    def end(self) -> None:
        self.turn.end()
        self._occupy("request", 0)

    def _occupy(self, kind: CallKind, places: int) -> None:
        self.load.open[self._kind] -= self._places
        self.load.open[kind] += places
        self._kind, self._places = kind, places

    async def wait(self, watch: Watch, most: float, recheck: float, places: int) -> None:
        """Return when it is time to read the ledger again. Raises `RateLimited` or `ClientGone`."""
        self.hold("wait", places)
        self.turn.end()
        if not self.gone:
            self._connection.on_hang_up = watch.wake
            try:
                crowded = min(self.load.open["wait"] / _RECHECKS_A_SECOND, _RAREST_RECHECK)
                await watch.wait(min(most, max(recheck, crowded)))
            finally:
                self._connection.on_hang_up = None
        await self.turn.take()  # also to end, as thousands can hang up at once
        if self.gone:
            raise ClientGone("the client has hung up")

    async def receive(self) -> Message:
        if not self._in_body:
            return await self._receive()
        self.turn.end()
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._time_for_body):
                message = await self._receive()
        except TimeoutError:
            raise BodyStalled(f"the body stalled for {self._timeout:g} s; send it again") from None
        earned = len(message.get("body", b"")) / _SLOWEST_BODY - (time.monotonic() - began)
        self._time_for_body = min(self._time_for_body + earned, self._timeout)
        self._in_body = message.get("more_body", False)
        await self.turn.take()
        return message

    async def send(self, message: Message) -> None:
        """In pieces, so that a call stays open, and counted, until its client has read nearly all."""
        if len(body := message.get("body", b"")) > _PIECE:
            last = (len(body) - 1) // _PIECE * _PIECE
            for start in range(0, last, _PIECE):
                await self.send({**message, "body": body[start : start + _PIECE], "more_body": True})
            message = {**message, "body": body[last:]}
        self._in_body = False  # a stream goes on receiving, but only to learn of a hang-up
        await (self._send_when_read(message) if self._connection.blocked else self._send(message))
        if message.get("more_body"):
            await self.turn.take()

    async def _send_when_read(self, message: Message) -> None:
        self.turn.end()
        loop = asyncio.get_running_loop()
        timers = (
            loop.call_later(_SLOW_AFTER, self._count_slow),
            loop.call_later(self._timeout, self._connection.drop),
        )
        try:
            await self._send(message)
        finally:
            self.load.slow_readers.pop(self._connection, None)
            for timer in timers:
                timer.cancel()

    def _count_slow(self) -> None:
        slow = self.load.slow_readers
        slow[self._connection] = None
        if len(slow) > _MOST_SLOW_READERS:
            del slow[oldest := next(iter(slow))]
            oldest.drop()

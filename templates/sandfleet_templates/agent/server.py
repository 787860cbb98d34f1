"""The guest's end of the channel: moves bytes, and hands each message to its call."""

import json
import os
import select
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from . import messages
from .link import GuestLink
from .loop import Loop

if TYPE_CHECKING:
    from .containers.services import ComposeServices, Container

Request = dict[str, Any]
View = Callable[[], AbstractContextManager[None]]

_PAGE = 4096
_CONGESTED_AT = 2 * messages.WINDOW  # unacknowledged bytes at which all output has to wait


class CallRefused(Exception):
    """A request cannot be met. The message is shown to the user."""


class AgentCall:
    """One request in progress. An exception in any of its steps refuses that request alone."""

    container: "Container | None" = None  # of the service that the request names
    view: View = nullcontext  # in which its steps see files

    def __init__(self, server: "Server", number: int) -> None:
        self.server = server
        self.number = number
        self.credit = messages.WINDOW
        self.subject = "serve the request"  # completes "cannot ..."
        self._consumed = 0

    @property
    def may_send(self) -> bool:
        """If not, `on_credit` is called when that may have changed."""
        return self.credit > 0 and not self.server.congested

    def begin(self, request: Request) -> None:
        if name := request.get("service"):
            assert self.server.services
            self.subject = f"enter the service {name}"
            self.container = self.server.services.find(name)
            self.view, request = self.container.view("mnt"), self.container.with_defaults(request)
        self.run_step(self.start, request)

    def start(self, request: Request) -> None:
        raise NotImplementedError

    def on_data(self, data: bytes) -> None:
        """Take input, and call `consumed` once it has been written."""

    def on_end(self) -> None:
        """The input is complete."""

    def on_credit(self) -> None:
        """More may be sent."""

    def abandon(self) -> None:
        """Release everything, since the call was cancelled or refused."""

    def send(self, kind: int, body: bytes) -> None:
        self.credit -= len(body) + messages.FEE
        self.server.send(kind, self.number, body)

    def consumed(self, size: int) -> None:
        self._consumed += size + messages.FEE
        if self._consumed >= messages.CREDIT_AFTER and self.number in self.server.calls:
            self.server.send(messages.CREDIT, self.number, self._consumed.to_bytes(4, "little"))
            self._consumed = 0

    def finish(self, kind: int = messages.DONE, body: bytes = b"") -> None:
        if self.server.calls.pop(self.number, None) and self.number != messages.NOTICE:
            self.server.send(kind, self.number, body)

    def run_step(self, step: Callable[..., None], *arguments: object) -> None:
        try:
            with self.view():
                step(*arguments)
        except Exception as error:
            with self.view():
                self.abandon()
            cause = error.strerror if isinstance(error, OSError) else str(error) or repr(error)
            reason = f"cannot {self.subject[:500]}: {cause}".encode(errors="backslashreplace")[:2000]
            if self.number == messages.NOTICE:
                self.server.send(messages.LOST, messages.NOTICE, reason)
            self.finish(messages.REFUSED, reason)


class Server:
    def __init__(
        self,
        loop: Loop,
        port: int | None,
        operations: Mapping[str, Callable[["Server", int], AgentCall]],
        services: "ComposeServices | None" = None,
    ) -> None:
        """`port` is a serial port. With None, `attach` supplies one vsock connection after another."""
        self.loop, self.services = loop, services
        self.calls: dict[int, AgentCall] = {}
        self.congested = False
        self._port = port
        self._is_connection = port is None
        self._operations = operations
        self._link = GuestLink()
        self._decoder = messages.MessageDecoder(messages.MAX_REQUEST)
        self._outgoing = b""
        # A virtio-serial port gives one page per read, but fills many buffers in one system call.
        self._buffer = memoryview(bytearray(64 * _PAGE))
        self._pages = [self._buffer[start : start + _PAGE] for start in range(0, len(self._buffer), _PAGE)]

    def send(self, kind: int, number: int, body: bytes = b"") -> None:
        self._link.send(messages.encode(kind, number, body))

    def attach(self, connection: int) -> None:
        self._disconnect()
        self._port = connection
        self._link.send_hello()

    def run(self) -> None:
        while True:
            self._update_congestion()
            events = select.POLLIN if self._flush() else select.POLLIN | select.POLLOUT
            if self._port is not None:
                self.loop.watch(self._port, self._read, events)
            self.loop.turn()

    def _disconnect(self) -> None:
        if self._port is not None:
            self.loop.unwatch(self._port)
            os.close(self._port)
        self._port, self._outgoing = None, b""

    def _update_congestion(self) -> None:
        """Bound what many calls queue up together. Judged once a turn, so that each gets its share."""
        was_congested, self.congested = self.congested, len(self._link.unacked) > _CONGESTED_AT
        if was_congested and not self.congested:
            for call in list(self.calls.values()):
                call.run_step(call.on_credit)

    def _flush(self) -> bool:
        """Write what the port takes, and say whether that was everything."""
        while self._port is not None and (data := self._outgoing or self._link.transmit()):
            try:
                self._outgoing = data[os.write(self._port, data) :]
            except BlockingIOError:
                self._outgoing = data
                return False
            except OSError:
                if not self._is_connection:
                    raise
                self._disconnect()
        return True

    def _read(self) -> None:
        assert self._port is not None
        try:
            size = os.readv(self._port, self._pages)
        except BlockingIOError:
            return
        except OSError:
            if not self._is_connection:
                raise
            size = 0
        if not size and self._is_connection:
            self._disconnect()
        elif not size:
            time.sleep(0.05)  # no host is attached, and the port would report that without pause
        for kind, number, body in self._decoder.feed(self._link.receive(self._buffer[:size])):
            self._dispatch(kind, number, body)

    def _dispatch(self, kind: int, number: int, body: bytes) -> None:
        if kind == messages.REQUEST:
            request = json.loads(body.decode())
            opened = self.calls[number] = self._operations[request["op"]](self, number)
            opened.run_step(opened.begin, request)
        elif (call := self.calls.get(number)) is None:
            return  # it ended while the message was under way
        elif kind == messages.DATA:
            call.run_step(call.on_data, body)
        elif kind == messages.END:
            call.run_step(call.on_end)
        elif kind == messages.CREDIT:
            call.credit += int.from_bytes(body, "little")
            call.run_step(call.on_credit)
        elif kind == messages.CANCEL:
            del self.calls[number]
            with call.view():
                call.abandon()

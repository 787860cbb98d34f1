"""Joins a call to a TCP port on the guest's loopback."""

import errno
import os
import select
import socket
from contextlib import nullcontext, suppress
from functools import partial

from . import messages
from .boot.identity import OWN_ADDRESS
from .server import AgentCall, Request, View
from .streams import InputForwarder

# The last is for a server that listens on $HOSTNAME, as that of Next.js does.
_LOOPBACKS = ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"), (socket.AF_INET, OWN_ADDRESS))
_LINGER = 30.0


class Connect(AgentCall):
    """Each direction ends by itself, and the call ends with the second."""

    _socket: socket.socket | None = None
    _input: InputForwarder | None = None
    _reading = False

    def start(self, request: Request) -> None:
        self._port = request["port"]
        self.subject = f"connect to port {self._port} of the guest"
        self._untried = list(_LOOPBACKS)
        self._network: View = nullcontext
        if self.container:
            self.subject = f"connect to port {self._port} of the service {request['service']}"
            self._untried += [(socket.AF_INET, address) for address in self.container.addresses]
            self._network, self.view = self.container.view("net"), nullcontext
        self._try_next_address(errno.ECONNREFUSED)

    def _try_next_address(self, failure: int) -> None:
        while self._untried:
            self._close()
            family, host = self._untried.pop(0)
            with suppress(OSError), self._network():  # the guest may have switched a family off
                self._socket = sock = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
                if sock.connect_ex((host, self._port)) in (0, errno.EINPROGRESS):
                    check = partial(self.run_step, self._check, sock)
                    self.server.loop.watch(sock.fileno(), check, select.POLLOUT)
                    return
        raise OSError(failure, os.strerror(failure))

    def _check(self, sock: socket.socket) -> None:
        if failure := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._try_next_address(failure)
        elif sock.getsockname()[1] == self._port:  # nobody listens, and TCP has joined the socket to itself
            self._try_next_address(errno.ECONNREFUSED)
        else:
            self.server.loop.unwatch(sock.fileno())
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._input = InputForwarder(self, os.dup(sock.fileno()), self._on_input_closed)
            self._reading = True
            self.send(messages.OPENED, b"")
            self.on_credit()

    def on_data(self, data: bytes) -> None:
        assert self._input
        self._input.put(data)

    def on_end(self) -> None:
        assert self._input
        self._input.end()

    def on_credit(self) -> None:
        if self._socket and self._reading:
            self.server.loop.watch(self._socket.fileno(), partial(self.run_step, self._forward, self._socket))

    def _forward(self, sock: socket.socket) -> None:
        if not self.may_send:
            self.server.loop.unwatch(sock.fileno())
            return
        try:
            data = sock.recv(messages.MAX_CHUNK)
        except BlockingIOError:
            return
        if data:
            self.send(messages.DATA, data)
            return
        self._stop_reading()
        self.send(messages.CLOSED, b"")
        if self._input and self._input.closed:
            self._close()
            self.finish()

    def _on_input_closed(self) -> None:
        if self._socket and self._reading:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
        else:
            self._close()
            self.finish()

    def abandon(self) -> None:
        self._stop_reading()
        forwarder = self._input
        if forwarder and forwarder.ending and not forwarder.closed and self.number not in self.server.calls:
            self.server.loop.later(_LINGER, forwarder.close)  # a complete input still gets to its reader
            return
        self._close()
        if forwarder:
            forwarder.discard()

    def _stop_reading(self) -> None:
        self._reading = False
        if self._socket:
            self.server.loop.unwatch(self._socket.fileno())

    def _close(self) -> None:
        self._stop_reading()
        if self._socket:
            self._socket.close()
            self._socket = None

"""Carries many calls over one socket to a guest, in bounded memory whatever the guest does."""

import asyncio
import copy
import json
import socket
from collections.abc import Mapping
from contextlib import closing

from sandfleet_templates.agent import messages
from sandfleet_templates.agent.link import HostLink, ProtocolError
from sandfleet_workers.guest.call import GuestCall
from sandfleet_workers.guest.deadlines import QUICK_OPS, Deadlines
from sandfleet_workers.guest.errors import GuestError, GuestLost, printable, violation
from sandfleet_workers.guest.heartbeat import Heartbeat, HeartbeatPolicy
from sandfleet_workers.guest.state import CallState, ChannelState

_READ_SIZE = 128 * 1024
_CONGESTED_AT = 2 * 1024 * 1024  # unacknowledged bytes at which input has to wait
_MAX_UNACKED = 32 * 1024 * 1024
_STALL_FACTOR = 2  # a guest that is silent altogether is lost first


class Channel:
    """Owns the socket. Without `state` it waits for a booting agent to speak first.

    The socket's end says nothing about whose fault that is, so it fails no call: whoever watches the
    VMM reports the cause through `abort`.
    """

    def __init__(self, sock: socket.socket, state: ChannelState | None, policy: HeartbeatPolicy) -> None:
        saved = copy.deepcopy(state) or ChannelState(revision=messages.REVISION)
        self.revision = saved.revision
        self.starved = policy.starved
        self.deadlines = Deadlines(_STALL_FACTOR * policy.limit)
        self.failure: Exception | None = None
        self.calls = {number: GuestCall(self, number, call) for number, call in saved.calls.items()}
        self._loop = asyncio.get_running_loop()
        self._socket = sock
        self._link = HostLink(saved.received, saved.acked, saved.unacked)
        self._decoder = messages.MessageDecoder(messages.MAX_CHUNK, saved.undecoded)
        self._last_call = saved.last_call
        self._policy = policy
        self._heartbeat = Heartbeat(self._link, policy)
        self._timer: asyncio.TimerHandle | None = None
        self._outgoing = b""
        self._flush_due = False  # a flush is scheduled, or waits for room in the socket
        self._attached = False
        sock.setblocking(False)
        if state:
            self._link.resync()
        self.attach()
        self.start_heartbeat()

    @property
    def congested(self) -> bool:
        return len(self._link.unacked) > _CONGESTED_AT

    def open(self, request: Mapping[str, object]) -> GuestCall:
        self._send_request(self._last_call + 1, request)
        self._last_call += 1
        call = self.calls[self._last_call] = GuestCall(self, self._last_call, CallState(inbox=[]))
        call.is_quick = request["op"] in QUICK_OPS
        return call

    async def request(self, request: Mapping[str, object]) -> None:
        """Send a request that has no input or output, and wait until it is done."""
        with closing(self.open(request)) as call:
            await call.answer()

    def notify(self, request: Mapping[str, object]) -> None:
        """Send a request that needs no answer. The agent serves it before any later one."""
        self._send_request(messages.NOTICE, request)

    def _send_request(self, number: int, request: Mapping[str, object]) -> None:
        if self.failure:
            raise self.failure
        try:
            body = json.dumps(request, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            body = json.dumps(request).encode()  # surrogates stand for bytes that are not UTF-8
        if len(body) > messages.MAX_REQUEST:
            raise GuestError(f"the command and its environment are too large, at {len(body)} bytes")
        self.send(messages.REQUEST, number, body)

    def send(self, kind: int, number: int, body: bytes = b"") -> None:
        if self.failure:
            return
        self._link.send(messages.encode(kind, number, body))
        if len(self._link.unacked) > _MAX_UNACKED:
            self.abort(violation("it does not acknowledge what it is sent"))
        self._flush_soon()

    def forget(self, number: int) -> None:
        self.calls.pop(number, None)

    def abort(self, error: Exception) -> Exception:
        """Close the socket and fail every call, now and later. Always return the first cause."""
        if self.failure is None:
            self.failure = error
            self.detach()
            self.stop_heartbeat()
            self._socket.close()
            for call in self.calls.values():
                call.fail(error)
        return self.failure

    def save(self) -> ChannelState:
        return ChannelState(
            revision=self.revision,
            received=self._link.received,
            acked=self._link.acked,
            unacked=bytes(self._link.unacked),
            undecoded=bytes(self._decoder.pending),
            last_call=self._last_call,
            calls={number: call.save() for number, call in self.calls.items()},
        )

    def attach(self) -> None:
        if not (self._attached or self.failure):
            self._attached = True
            self._loop.add_reader(self._socket, self._read)
            self._flush_due = False
            self._flush_soon()

    def detach(self) -> None:
        """Leave the socket alone until `attach`."""
        if self._attached:
            self._attached = False
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)

    def start_heartbeat(self) -> None:
        if not (self._timer or self.failure):
            self._timer = self._loop.call_later(self._policy.tick, self._tick)

    def stop_heartbeat(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _tick(self) -> None:
        self._timer = None
        if self._heartbeat.tick():
            if self._link.started:
                self.deadlines.tick(self.calls.values(), self._heartbeat.ran)
            self._flush_soon()
            self.start_heartbeat()
        else:
            self.abort(GuestLost(f"the guest did not respond for {self._heartbeat.limit:g} s"))

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.detach()
            return
        was_congested = self.congested
        try:
            for message in self._decoder.feed(self._link.receive(data)):
                self._deliver(*message)
        except ProtocolError as error:
            self.abort(violation(error))
        if was_congested and not self.congested:
            for call in self.calls.values():
                call.wake()
        self._flush_soon()

    def _deliver(self, kind: int, number: int, body: bytes) -> None:
        if self.failure:
            return
        if kind == messages.LOST:
            self.abort(GuestLost(printable(body.decode(errors="replace"))))
        elif call := self.calls.get(number):
            call.deliver(kind, body)
        elif not 0 < number <= self._last_call:  # others were cancelled while this was under way
            raise ProtocolError("it answered a request that was never made")

    def _flush_soon(self) -> None:
        # Not at once, so that what is sent in one go shares a frame and wakes the guest only once.
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        if not self._attached:
            return
        try:
            while data := self._outgoing or self._link.transmit():
                self._outgoing = data
                self._outgoing = data[self._socket.send(data, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            self._loop.add_writer(self._socket, self._flush)
            return
        except OSError:
            self._outgoing = b""  # the reader comes to the socket's end after what is left in it
        self._loop.remove_writer(self._socket)
        self._flush_due = False

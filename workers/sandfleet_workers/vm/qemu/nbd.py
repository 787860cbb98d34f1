"""Serves a read-only drive to one QEMU, with the Network Block Device protocol on a socket pair.

QEMU has the client built in, so this needs no root, no device and no mount, and the jail only passes a
descriptor. A read is answered with its bytes or not at all: a guest never gets an I/O error from here.
"""

import asyncio
import contextlib
import math
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from sandfleet_templates.models import LazyDrive
from sandfleet_workers.vm.driver import VmFault

_GREETING = b"NBDMAGICIHAVEOPT" + struct.pack(">H", 3)  # fixed newstyle, and no padding
_OPTION, _OPTION_REPLY = struct.Struct(">8sII"), struct.Struct(">QIII")
_REQUEST, _REPLY = struct.Struct(">IHH8sQI"), struct.Struct(">II8s")
_OPTION_MAGIC, _REQUEST_MAGIC, _REPLY_MAGIC = 0x3E889045565A9, 0x25609513, 0x67446698
_GO, _ACK, _INFO, _UNSUPPORTED = 7, 1, 3, 1 << 31 | 1
_OF_EXPORT, _OF_BLOCKS, _READ_ONLY = 0, 3, 3
_READ, _DISCONNECT = 0, 2
_SECTOR, _LONGEST_OPTION = 512, 4096
_LONGEST_READ, _MOST_WAITING = 2 << 20, 16
# A guest could stop its timeout for good by reading round and round a drive that the cache cannot hold. So
# after two waits for a region, another is a stall only once the store is plainly at fault.
_REGION, _EXCUSED_WAITS, _USUAL_WAIT = 128 << 10, 2, 5.0


class _PendingRead(NamedTuple):
    cookie: bytes
    data: Future[bytearray]
    stalls_from: float


class StallClock:
    """The time for which any of a VM's drives has been waiting for the store. Any thread may use it."""

    def __init__(self) -> None:
        self._lock, self._stalls_from = threading.Lock(), dict[object, float]()
        self._seconds, self._read_at = 0.0, 0.0

    def seconds(self) -> float:
        with self._lock:
            return self._advance()

    def note(self, drive: object, stalls_from: float = math.inf) -> None:
        with self._lock:
            self._advance()
            self._stalls_from[drive] = stalls_from

    def _advance(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._seconds += max(
            self._read_at - max(before, min(self._stalls_from.values(), default=math.inf)), 0
        )
        return self._seconds


class NbdServer:
    """Has a thread of its own, so that a guest's reads never queue behind the worker's other work."""

    def __init__(
        self,
        drive: LazyDrive,
        ours: socket.socket,
        stall: StallClock,
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.sent = 0  # bytes of the drive
        self._drive, self._socket, self._on_failure = drive, ours, on_failure
        self._size = drive.size + -drive.size % _SECTOR
        self._loop = asyncio.get_running_loop()
        self._waiting: list[_PendingRead] = []
        self._stall, self._waits = stall, bytearray(self._size // _REGION + 1)
        self._wake = os.eventfd(0)
        self._ended = self._loop.create_future()
        self._use = contextlib.ExitStack()
        self._use.enter_context(drive.in_use())
        threading.Thread(target=self._run, name="nbd", daemon=True).start()

    async def close(self) -> None:
        with self._use, self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            await self._ended
            wake, self._wake = self._wake, -1
            if wake >= 0:
                os.close(wake)

    def _run(self) -> None:
        try:
            self._negotiate()
            self._transmit()
        except (ConnectionError, EOFError):
            pass  # how QEMU has ended tells why
        except Exception as error:
            self._loop.call_soon_threadsafe(self._on_failure, error)
        finally:
            for read in self._waiting:
                read.data.cancel()
            self._stall.note(self)
            self._loop.call_soon_threadsafe(self._ended.set_result, None)

    def _negotiate(self) -> None:
        def reply(kind: int, body: bytes = b"") -> None:
            self._socket.sendall(_OPTION_REPLY.pack(_OPTION_MAGIC, option, kind, len(body)) + body)

        self._socket.sendall(_GREETING)
        self._receive(4)
        while True:
            _, option, length = _OPTION.unpack(self._receive(_OPTION.size))
            if length > _LONGEST_OPTION:
                raise _violation()
            self._receive(length)
            if option == _GO:
                reply(_INFO, struct.pack(">HQH", _OF_EXPORT, self._size, _READ_ONLY))
                reply(_INFO, struct.pack(">HIII", _OF_BLOCKS, 1, 4096, _LONGEST_READ))
                return reply(_ACK)
            reply(_UNSUPPORTED)

    def _transmit(self) -> None:
        while True:
            if not self._waiting or self._has_request():
                magic, _, kind, cookie, offset, size = _REQUEST.unpack(self._receive(_REQUEST.size))
                if kind == _DISCONNECT:
                    return
                if (magic, kind) != (_REQUEST_MAGIC, _READ) or size > min(_LONGEST_READ, self._size - offset):
                    raise _violation()
                data, stalls_from = self._drive.read(offset, size), math.inf
                if not data.done():
                    data.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._wake_up))
                    stalls_from = time.monotonic() + (0 if self._excuse_wait(offset, size) else _USUAL_WAIT)
                self._waiting.append(_PendingRead(cookie, data, stalls_from))
            self._answer()

    def _excuse_wait(self, offset: int, size: int) -> bool:
        regions = range(offset // _REGION, (offset + size - 1) // _REGION + 1)
        excused = [region for region in regions if self._waits[region] < _EXCUSED_WAITS]
        for region in excused:
            self._waits[region] += 1
        return bool(excused)

    def _has_request(self) -> bool:
        """Wait for one, or for a read to end."""
        events = select.poll()
        events.register(self._wake, select.POLLIN)
        events.register(self._socket, select.POLLIN if len(self._waiting) < _MOST_WAITING else 0)
        ready = dict(events.poll())
        if ready.get(self._socket.fileno(), 0) & ~select.POLLIN:  # hung up: nobody wants what it still holds
            raise EOFError
        if self._wake in ready:
            os.eventfd_read(self._wake)
        return self._socket.fileno() in ready

    def _wake_up(self) -> None:
        if self._wake >= 0:
            os.eventfd_write(self._wake, 1)

    def _answer(self) -> None:
        done = [each for each in self._waiting if each.data.done()]
        self._waiting = [each for each in self._waiting if each not in done]
        self._stall.note(self, min((each.stalls_from for each in self._waiting), default=math.inf))
        for cookie, read, _ in done:
            self._socket.sendall(_REPLY.pack(_REPLY_MAGIC, 0, cookie) + (data := read.result()))
            self.sent += len(data)

    def _receive(self, size: int) -> bytes:
        if len(data := self._socket.recv(size, socket.MSG_WAITALL) if size else b"") < size:
            raise EOFError
        return data


def _violation() -> VmFault:
    return VmFault("the VMM asked a read-only drive for something that it does not offer")

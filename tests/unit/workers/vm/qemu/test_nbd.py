"""The server of a lazy drive, with a socket in QEMU's place and a store that never answers."""

import contextlib
import socket
from concurrent.futures import Future
from types import SimpleNamespace

from sandfleet_workers.vm.qemu import nbd
from tests.support.stand_in import eventually


class StalledDrive:
    size, in_use = 1 << 30, contextlib.nullcontext

    def __init__(self):
        self.reads = []

    def read(self, offset, size):
        self.reads.append(read := Future())
        return read


@contextlib.asynccontextmanager
async def serving(reads, stall):
    (ours, theirs), drive = socket.socketpair(), StalledDrive()
    with theirs:
        theirs.sendall(bytes(4) + nbd._OPTION.pack(b"IHAVEOPT", nbd._GO, 0))
        theirs.sendall(nbd._REQUEST.pack(nbd._REQUEST_MAGIC, 0, nbd._READ, bytes(8), 0, 512) * reads)
        server = nbd.NbdServer(drive, ours, stall, print)

        async def is_waiting():
            return len(server._waiting) == min(reads, nbd._MOST_WAITING)

        try:
            await eventually(is_waiting)
            drive.server = server
            yield drive
        finally:
            await server.close()


async def test_requests_that_are_left_in_a_closed_socket_are_not_taken_up():
    async with serving(100, nbd.StallClock()) as drive:
        pass
    assert len(drive.reads) == nbd._MOST_WAITING
    assert all(read.cancelled() for read in drive.reads)


async def test_drives_that_wait_at_the_same_time_stall_their_vm_once(monkeypatch):
    now = [1.0]
    monkeypatch.setattr(nbd, "time", SimpleNamespace(monotonic=lambda: now[0]))
    stall = nbd.StallClock()
    async with serving(2, stall):
        async with serving(2, stall):
            now[0] += 10
            assert stall.seconds() == 10
        now[0] += 5
    now[0] += 100
    assert stall.seconds() == 15


async def test_a_guest_cannot_stop_its_clock_by_reading_the_same_again_and_again(monkeypatch):
    async def only_the_third_is_left():
        return len(drive.server._waiting) == 1 and stall._stalls_from[drive.server] > 1

    now = [1.0]
    monkeypatch.setattr(nbd, "time", SimpleNamespace(monotonic=lambda: now[0]))
    async with serving(3, stall := nbd.StallClock()) as drive:
        for read in drive.reads[:2]:
            read.set_result(bytearray(512))
        await eventually(only_the_third_is_left)
        now[0] += 4
        assert stall.seconds() == 0
        now[0] += 60  # the store is away
        assert stall.seconds() == 59

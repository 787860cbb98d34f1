"""A Python process stands in for QEMU. It writes to a private mapping, unless it is told to stand still."""

import os
import subprocess
import sys

import pytest

from sandfleet_workers.jail import seccomp
from sandfleet_workers.vm.formats import pages
from sandfleet_workers.vm.formats.sparse import PAGE
from sandfleet_workers.vm.process import write_tracker
from sandfleet_workers.vm.qemu import memory as memory_module
from sandfleet_workers.vm.qemu.memory import GuestMemory

COUNT = 4000
WRITER = """
import ctypes, errno, mmap, os, random, select, sys
from sandfleet_workers.jail.spawner_main import install_filter
install_filter(bytes.fromhex(sys.argv[2]))
file, source, dice = open(sys.argv[1], "rb"), open("/dev/urandom", "rb", 0), random.Random(1)
memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
print(ctypes.addressof(ctypes.c_char.from_buffer(memory)), flush=True)
while line := os.read(0, 100).split():
    if line[0] == b"write":  # each page of a range, and then on and on in a smaller one
        start, end, busy = map(int, line[1:])
        memory[start << 12 : end << 12] = dice.randbytes(end - start << 12)
        print(flush=True)
        while busy and not select.select([0], [], [], 0)[0]:
            at = dice.randrange(busy << 12)
            memory[at] ^= 1
            source.readinto(memoryview(memory)[(at := dice.randrange(busy << 12)) : at + 1])  # by the kernel
    elif line[0] == b"track":
        libc = ctypes.CDLL(None, use_errno=True)
        print(libc.syscall(323, 1), errno.errorcode[ctypes.get_errno()], end=" ")
        print(libc.ioctl(0, ctypes.c_ulong(0xC018AA3F), 0), errno.errorcode[ctypes.get_errno()], flush=True)
    else:
        print(flush=True)
"""
tracking = pytest.mark.skipif(not write_tracker.is_supported(), reason="needs userfaultfd of Linux 6.7")


class Writer:
    def __init__(self, child, folder):
        self.child, self._folder, self._address = child, folder, int(child.stdout.readline())
        self.memory, self.layers = GuestMemory(child.pid, (self._address, COUNT)), []

    def ask(self, line):
        self.child.stdin.write(line.encode())
        return self.child.stdout.readline().split()

    def capture(self, *, follows_last=True):
        """The pages that were copied while it ran, and in its pause."""
        (target := self._folder / str(len(os.listdir(self._folder)))).mkdir()
        self.memory.begin(target, follows_last=follows_last)
        self.memory.start_tracking()
        self.memory.copy_ahead()
        self.ask("stand")
        paused = self.memory.take()
        self.layers += (layers := self.memory.finish())
        return sum(layer.stat().st_size // PAGE for layer in layers) - paused, paused

    def assert_exact(self):
        (rebuilt := self._folder / "rebuilt").write_bytes((self._folder / "base").read_bytes())
        pages.apply(self.layers, COUNT, rebuilt)
        with open(f"/proc/{self.child.pid}/mem", "rb") as real:
            assert os.pread(real.fileno(), COUNT * PAGE, self._address) == rebuilt.read_bytes()


@pytest.fixture
def writer(tmp_path):
    (tmp_path / "base").write_bytes(b"b" * COUNT * PAGE)
    rules = seccomp.program(read_write_is_stdin=False).hex()
    argv = [sys.executable, "-c", WRITER, tmp_path / "base", rules]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
        writer = Writer(child, tmp_path)
        yield writer
        child.kill()
        writer.memory.close()


@tracking
def test_only_what_is_written_meanwhile_is_copied_in_the_pause(writer):
    writer.ask("write 0 3000 200")
    ahead, paused = writer.capture()
    assert (ahead >= 3000, paused <= 200) == (True, True)
    writer.assert_exact()
    writer.ask("write 2990 3010 0")
    assert writer.capture() == (20, 0)
    writer.assert_exact()


@tracking
def test_a_guest_that_writes_as_fast_as_it_is_copied_is_captured_all_the_same(writer, monkeypatch):
    monkeypatch.setattr(memory_module, "_FEW_PAGES", 0)
    for _ in range(5):
        writer.ask(f"write 0 100 {COUNT}")
        writer.capture()
        writer.assert_exact()


@tracking
def test_what_a_failed_capture_took_is_in_the_next_one(writer):
    writer.ask("write 0 100 0")
    writer.capture()
    writer.layers.clear()
    assert writer.capture(follows_last=False) == (100, 0)
    writer.assert_exact()


@tracking
def test_the_jailed_process_keeps_no_userfaultfd_and_can_neither_make_nor_use_one(writer):
    before = os.listdir(f"/proc/{writer.child.pid}/fd")
    writer.capture()
    assert os.listdir(f"/proc/{writer.child.pid}/fd") == before
    assert writer.ask("track") == [b"-1", b"ENOSYS", b"-1", b"EPERM"]


@tracking
def test_tracking_a_process_that_has_ended_leaves_its_status_to_its_owner(writer):
    writer.child.kill()
    writer.memory.start_tracking()
    assert writer.child.wait() == -9


def test_without_a_tracker_all_is_copied_in_the_pause(writer):
    writer.memory.may_track = False
    for end in (300, 400):
        writer.ask(f"write 0 {end} 100")
        assert writer.capture() == (0, end)
        writer.assert_exact()

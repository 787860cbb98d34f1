"""Finds the pages that a running process writes, by the write protection of Linux 6.7. All of this blocks.

The kernel itself lifts a page's protection at its next write, so the process never waits for the worker.
It sees every writer: the guest under KVM or emulation, the VMM, and the kernel in a read(2).
"""

import ctypes
import errno
import fcntl
import os
import struct
from array import array
from contextlib import ExitStack
from functools import cache
from typing import Self

from sandfleet_workers.vm.formats.sparse import PAGE
from sandfleet_workers.vm.process.page_copier import MemoryRange
from sandfleet_workers.vm.process.remote_calls import remote_calls

_CLOSE, _USERFAULTFD, _PIDFD_GETFD = 3, 323, 438
_FLAGS = os.O_CLOEXEC | 1  # for faults in user mode only, which needs no privilege
_API, _REGISTER, _SCAN = 0xC018AA3F, 0xC020AA00, 0xC0606610
_VERSION, _ASYNCHRONOUS, _WRITE_PROTECT = 0xAA, 1 << 15, 2
_PROTECT_MATCHES, _ONLY_IF_REGISTERED = 1, 2
_WRITTEN, _OF_FILE, _PRESENT, _SWAPPED = 2, 4, 8, 16
_REGIONS = 4096  # that one scan reports

_libc = ctypes.CDLL(None, use_errno=True)


@cache
def is_supported() -> bool:
    if os.uname().machine != "x86_64":
        return False
    try:
        with ExitStack() as stack:
            stack.callback(os.close, faults := _system_call(_USERFAULTFD, _FLAGS))
            _enable(faults)
    except OSError:  # an older kernel, or a container's seccomp profile
        return False
    return True


class WriteTracker:
    def __init__(self, mapping: MemoryRange, table: int, descriptors: ExitStack) -> None:
        (self._address, self._pages), self._table = mapping, table
        self._regions = array("Q", bytes(24 * _REGIONS))
        self.close = descriptors.close

    @classmethod
    def attach(cls, pid: int, mapping: MemoryRange) -> Self:
        """To a private mapping of a child. A userfaultfd serves only the process that made it."""
        with ExitStack() as stack:
            stack.callback(os.close, process := os.pidfd_open(pid))
            with remote_calls(pid) as call:
                theirs = call(_USERFAULTFD, _FLAGS)
                try:
                    stack.callback(os.close, faults := _system_call(_PIDFD_GETFD, process, theirs, 0))
                finally:
                    call(_CLOSE, theirs)
            if os.readlink(f"/proc/self/fd/{faults}") != "anon_inode:[userfaultfd]":
                raise OSError(errno.EBADF, "the VMM has exchanged a descriptor")
            _enable(faults)
            address, pages = mapping
            fcntl.ioctl(faults, _REGISTER, struct.pack("4Q", address, pages * PAGE, _WRITE_PROTECT, 0))
            stack.callback(os.close, table := os.open(f"/proc/{pid}/pagemap", os.O_RDONLY))
            return cls(mapping, table, stack.pop_all())

    def written(self, *, ever: bool) -> bytearray:
        """A layer's map of the pages that were written since the last call, or `ever`.

        Copy them after this returns: a write that the copy misses is then in the next answer.
        """
        found, start, end = bytearray(self._pages), self._address, self._address + self._pages * PAGE
        filters = _OF_FILE, _OF_FILE | (0 if ever else _WRITTEN), _PRESENT | _SWAPPED, 0
        while start < end:
            head = 96, _PROTECT_MATCHES | _ONLY_IF_REGISTERED, start, end, 0
            request = array("Q", (*head, self._regions.buffer_info()[0], _REGIONS, 0, *filters))
            for at in range(0, 3 * fcntl.ioctl(self._table, _SCAN, request), 3):
                first, last = ((each - self._address) // PAGE for each in self._regions[at : at + 2])
                found[first:last] = b"\1" * (last - first)
            start = request[4]
        return found


def _enable(faults: int) -> None:
    fcntl.ioctl(faults, _API, struct.pack("3Q", _VERSION, _ASYNCHRONOUS, 0))


def _system_call(*arguments: int) -> int:
    if (result := int(_libc.syscall(*map(ctypes.c_long, arguments)))) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result

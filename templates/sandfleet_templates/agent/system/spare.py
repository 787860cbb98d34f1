"""Makes devices of parts of the spare drive: the read-only inputs at its start, and each volume's files."""

import ctypes
import fcntl
import os
import struct
import time

from ..boot.image import SPARE_DRIVE
from ..server import CallRefused

_BLKPG, _ADD_PARTITION = 0x1269, 1
_GROWS_WITHIN = 10_000  # checks, a millisecond apart


def inputs_device() -> str:
    fd = os.open(SPARE_DRIVE, os.O_RDONLY)
    try:
        os.posix_fadvise(fd, 0, 4096, os.POSIX_FADV_DONTNEED)  # it may have been read while it was blank
        blocks, shift = struct.unpack("<4xI16xI", os.pread(fd, 28, 1024))  # of ext4's superblock
    finally:
        os.close(fd)
    if not blocks:
        raise CallRefused("it is blank")
    return device(1, 0, blocks << 10 + shift)


def device(number: int, offset: int, size: int) -> str:
    """A partition, since the whole drive could be mounted only once."""
    fd = os.open(SPARE_DRIVE, os.O_RDONLY)
    try:
        for _ in range(_GROWS_WITHIN):  # the kernel learns a new size some time after the VMM's interrupt
            if os.lseek(fd, 0, os.SEEK_END) >= offset + size:
                break
            time.sleep(0.001)
        partition = ctypes.create_string_buffer(struct.pack("qqi132x", offset, size, number))
        fcntl.ioctl(
            fd, _BLKPG, struct.pack("iiiP", _ADD_PARTITION, 0, len(partition), ctypes.addressof(partition))
        )
    finally:
        os.close(fd)
    return f"{SPARE_DRIVE}{number}"

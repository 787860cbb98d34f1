"""Grows the writable file system of a clone whose drive is larger than its base's."""

import fcntl
import os
import struct
import time

from ..boot.image import WRITABLE_DRIVE
from ..server import AgentCall, Request, Server
from . import kernel

_EXT4_IOC_RESIZE_FS = 0x40086610
_SECTOR = 512
_LAZIEST = "1000000"  # times as long as one table took, before the kernel would clear the next


def open_drive_size() -> int:
    """Call before any command runs, as one may cover or unmount /sys."""
    return os.open(f"/sys/block/{os.path.basename(WRITABLE_DRIVE)}/size", os.O_RDONLY)


class GrowDisk(AgentCall):
    def __init__(self, drive_size: int, upper: int, server: Server, number: int) -> None:
        super().__init__(server, number)
        self._drive_size = drive_size
        self._upper = upper

    def start(self, request: Request) -> None:
        size = request["size"]
        self.subject = f"grow the disk to {size >> 20} MiB"
        # The kernel reads the drive's new size some time after the VMM's interrupt. If it never does, the
        # host gives up on a silent guest.
        while int(os.pread(self._drive_size, 32, 0)) * _SECTOR < size:
            time.sleep(0.001)
        blocks = size // os.fstatvfs(self._upper).f_bsize
        # With noinit_itable, the kernel would fill the new inode tables with zeros: a 32nd of the disk.
        kernel.set_mount_option(self._upper, "..", "init_itable", _LAZIEST)
        fcntl.ioctl(self._upper, _EXT4_IOC_RESIZE_FS, struct.pack("Q", blocks))
        kernel.set_mount_option(self._upper, "..", "noinit_itable")
        self.finish()

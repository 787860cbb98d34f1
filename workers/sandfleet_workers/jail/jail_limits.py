"""What the jail allows a VM's programs."""

import ctypes
import os
from pathlib import Path

from sandfleet_workers.jail.cgroups import JailLimits

_DEVICE_CPUS = 0.5  # for the threads that serve the guest's disks, channel and NIC
_OWN_MEMORY = 384  # MiB: the VMM's heap, translated code, and some page cache
_PAGE_TABLES = 32  # at most this part of the guest's memory
_OWN_THREADS = 256
_TMPFS = 0x01021994


def vmm_limits(folder: Path, cpus: int, memory: int, disk: int) -> JailLimits:
    """For a guest's sizes in MiB. No guest reaches these limits: they stop a VMM that has gone wrong."""
    largest_file = max(disk, memory) * 9 // 8 + 64
    memory += memory // _PAGE_TABLES + _OWN_MEMORY
    if _is_in_memory(folder):  # then what it writes cannot be evicted
        memory += largest_file
    return JailLimits(cpus + _DEVICE_CPUS, memory << 20, _OWN_THREADS + cpus, largest_file << 20)


def _is_in_memory(folder: Path) -> bool:
    status = (ctypes.c_long * 16)()
    return ctypes.CDLL(None).statfs(os.fsencode(folder), status) == 0 and status[0] == _TMPFS

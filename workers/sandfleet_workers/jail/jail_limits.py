"""What the jail allows a VM's programs."""

import ctypes
import os
from pathlib import Path

from sandfleet_workers.jail import JailLimits
from sandfleet_workers.vm.driver import VmSpec

_DEVICE_CPUS = 0.5  # for the threads that serve the guest's disks, channel and NIC
_OWN_MEMORY = 256  # MiB: the VMM's heap, translated code, and some page cache
_PAGE_TABLES = 32  # at most this part of the guest's memory
_OWN_THREADS = 256
_TMPFS = 0x01021994


def vmm_limits(spec: VmSpec) -> JailLimits:
    """No guest reaches the limits on memory, tasks and file size. They hold a VMM that has gone wrong."""
    shape = spec.shape
    memory = shape.memory + shape.memory // _PAGE_TABLES + _OWN_MEMORY
    largest_file = max(shape.disk, shape.memory) * 9 // 8 + 64
    if _is_in_memory(spec.folder):  # then what it writes cannot be evicted
        memory += largest_file
    return JailLimits(shape.cpus + _DEVICE_CPUS, memory << 20, _OWN_THREADS + shape.cpus, largest_file << 20)


def _is_in_memory(folder: Path) -> bool:
    status = (ctypes.c_long * 16)()
    return ctypes.CDLL(None).statfs(os.fsencode(folder), status) == 0 and status[0] == _TMPFS

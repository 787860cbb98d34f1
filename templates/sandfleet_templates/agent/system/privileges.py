"""Capabilities and seccomp filters, which Python does not wrap."""

import ctypes
import os
import struct
import time
from collections.abc import Collection

from .kernel import check, libc

# In the order of their numbers.
_CAPABILITIES = """
CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE NET_BIND_SERVICE
NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT SYS_PTRACE SYS_PACCT
SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP
MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE
"""
_PR_SET_SECCOMP, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 22, 24, 38
_SECCOMP_MODE_FILTER, _INSTRUCTION, _LONGEST_FILTER = 2, 8, 4096
_DETACH, _SEIZE, _INTERRUPT, _GET_FILTER = 17, 0x4206, 0x4207, 0x420C
_WALL = 0x40000000
_STOP_WITHIN = 10.0

_prctl, _ptrace = libc.prctl, libc.ptrace
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
_ptrace.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_ulong, ctypes.c_ulong]


def all_but(kept: Collection[str]) -> list[int]:
    """The numbers of the capabilities other than those, which are named like CAP_CHOWN."""
    return [number for number, name in enumerate(_CAPABILITIES.split()) if f"CAP_{name}" not in kept]


def restrict(dropped: list[int], seccomp_filter: bytes, *, no_new_privileges: bool) -> None:
    """For the programs that this thread starts. The thread itself can still change its user."""
    for number in dropped:
        check(_prctl(_PR_CAPBSET_DROP, number, 0, 0, 0), "capabilities")
    if no_new_privileges:
        check(_prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "no_new_privs")
    if seccomp_filter:
        code = ctypes.create_string_buffer(seccomp_filter)
        header = struct.pack("HP", len(seccomp_filter) // _INSTRUCTION, ctypes.addressof(code))
        program = ctypes.create_string_buffer(header)
        check(_prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(program), 0, 0), "seccomp")


def first_filter_of(pid: int) -> bytes:
    """The kernel shows it only to a tracer, and only while the process is stopped."""
    check(_ptrace(_SEIZE, pid, 0, 0), "ptrace")
    signal = 0
    try:
        check(_ptrace(_INTERRUPT, pid, 0, 0), "ptrace")
        deadline = time.monotonic() + _STOP_WITHIN
        while not (stopped := os.waitpid(pid, _WALL | os.WNOHANG))[0]:
            if time.monotonic() > deadline:
                raise RuntimeError("its first process does not respond")
            time.sleep(0.001)
        if os.WIFSTOPPED(status := stopped[1]) and not status >> 16:  # for a signal, which it must still get
            signal = os.WSTOPSIG(status)
        code = ctypes.create_string_buffer(_INSTRUCTION * _LONGEST_FILTER)
        check(length := _ptrace(_GET_FILTER, pid, 0, ctypes.addressof(code)), "seccomp")
        return code.raw[: _INSTRUCTION * length]
    finally:
        _ptrace(_DETACH, pid, 0, signal)

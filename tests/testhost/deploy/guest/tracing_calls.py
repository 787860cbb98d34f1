"""Makes the system calls with which a worker copies a running guest's memory, and prints those that fail."""

import ctypes
import os
import signal

libc = ctypes.CDLL(None, use_errno=True)
if not (child := os.fork()):
    signal.pause()
calls = {
    "userfaultfd": (323, 1),
    "ptrace": (101, 0x4206, child, 0, 0),  # PTRACE_SEIZE
    "pidfd_getfd": (438, os.pidfd_open(child), 0, 0),
    "process_vm_readv": (310, child, 0, 0, 0, 0, 0),
}
print("refused:", *(name for name, call in calls.items() if libc.syscall(*map(ctypes.c_long, call)) < 0))
os.kill(child, signal.SIGKILL)

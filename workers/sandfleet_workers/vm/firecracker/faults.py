"""Whose fault it is when a Firecracker's guest stops, from its log and its console. No I/O here."""

import errno
import os
import re
from pathlib import Path

from sandfleet_workers.guest import GuestLost
from sandfleet_workers.vm.driver import AccelFault, DiskFailed, DiskFull, VmFault
from sandfleet_workers.vm.process.exit_reason import guest_exit_reason

_DRIVE_ERROR = re.compile(r"Failed to execute (\w+) virtio block request: .{,99}?Os \{ code: (\d{1,3}),")
_OF_KVM = re.compile(r"KVM_EXIT_(FAIL_ENTRY|INTERNAL_ERROR)|Kvm error|vcpu run: (?!Shutdown)")
_TRIPLE_FAULT = "exit reason on vcpu run: Shutdown"
_BROKEN_QUEUE = re.compile(r"InvalidAvailIdx|available virtio descriptors \d+ is greater than queue size")
_HALTED = re.compile(r"\] reboot: (System halted|Power down)")


def of_log(log: str, folder: Path) -> VmFault | None:
    """Firecracker passes the errors of a drive's file on to the guest, where they must never reach a job.

    Others than these are the guest's own, such as a write to a read-only drive.
    """
    for operation, number in _DRIVE_ERROR.findall(log):
        if int(number) in (errno.ENOSPC, errno.EDQUOT):
            return DiskFull(folder)
        if int(number) in (errno.EIO, errno.EROFS, errno.ENOMEM, errno.ESTALE):
            verb = "read" if operation == "In" else "write"
            return DiskFailed(f"the host could not {verb} a VM's disk: {os.strerror(int(number))}")
    return None


def of_console(console: str) -> GuestLost | None:
    """A guest has no way to switch itself off, and only halts."""
    return guest_exit_reason(console, powered_off=True) if _HALTED.search(console) else None


def of_exit(code: int, how: str, log: str, console: str) -> Exception:
    """Firecracker exits with 0 when its guest reboots, as it does after a panic."""
    if code == 0 or _TRIPLE_FAULT in log:
        return guest_exit_reason(console, powered_off=False)
    if _BROKEN_QUEUE.search(log):  # it panics by design, which must not count against the worker
        return GuestLost("the guest's kernel corrupted the queue of one of its devices")
    return (AccelFault if _OF_KVM.search(log) else VmFault)(f"the VMM {how}")


def of_refusal(refusal: VmFault, folder: Path) -> VmFault:
    if re.search(rf"\(os error ({errno.ENOSPC}|{errno.EDQUOT})\)", str(refusal)):
        return DiskFull(folder)
    return AccelFault(str(refusal)) if _OF_KVM.search(str(refusal)) else refusal

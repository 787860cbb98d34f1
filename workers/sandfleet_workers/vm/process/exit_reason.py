"""Why a guest or its VMM stopped."""

import re
import signal

from sandfleet_workers.guest import GuestLost
from sandfleet_workers.guest.errors import printable
from sandfleet_workers.vm.driver import VmFault

_FROM_THE_HOST = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGBUS)
# QEMU exits with 0 when a signal asks it to. Firecracker catches SIGBUS and SIGHUP, and exits with these.
_NO_CRASH = {0, 149, 156, *(-number for number in _FROM_THE_HOST)}


def guest_exit_reason(console: str, *, powered_off: bool) -> GuestLost:
    before, panic, after = console.rpartition("Kernel panic - not syncing: ")
    if not panic:
        return GuestLost("the guest powered off" if powered_off else "the guest rebooted")
    cause = after.partition("\n")[0].strip()
    # If the agent died, its last line is what the kernel's own message lacks.
    if "kill init" in cause and (lines := re.findall(r"^[^[\s].*\S", before, re.MULTILINE)):
        cause += f" ({lines[-1]})"
    return GuestLost(f"the guest's kernel panicked: {printable(cause, 300)}")


def with_blame(fault: VmFault, exit_code: int, *, guest_ran: bool) -> VmFault:
    """Note on the fault of a VMM's exit whether it crashed by itself, or ended for a signal or the disk."""
    fault.by_host = exit_code in _NO_CRASH
    fault.crashed = guest_ran and not fault.by_host
    return fault

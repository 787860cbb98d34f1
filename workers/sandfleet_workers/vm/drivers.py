"""The VMMs that a worker can use."""

from sandfleet._errors import HostError
from sandfleet_workers.jail import FIRST_USER
from sandfleet_workers.vm.driver import Accel, Driver
from sandfleet_workers.vm.qemu import QemuDriver

_DRIVERS = {"qemu": QemuDriver.open}


async def open_driver(
    vmm: str = "qemu", *, accel: Accel, cpu_model: str | None = None, first_user: int = FIRST_USER
) -> Driver:
    """Raise HostError if this host lacks the VMM, or the VMM lacks the CPU model."""
    if vmm not in _DRIVERS:
        raise HostError(f"There is no driver for the VMM {vmm!r}. Use one of: {', '.join(_DRIVERS)}.")
    return await _DRIVERS[vmm](accel, cpu_model, first_user)

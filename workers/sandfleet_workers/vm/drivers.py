"""The VMMs that a worker can use."""

from pathlib import Path

from sandfleet.errors import HostError
from sandfleet_store.runtime.settings import Settings
from sandfleet_workers.jail.jail import FIRST_USER
from sandfleet_workers.vm.driver import Accel, Driver
from sandfleet_workers.vm.firecracker.driver import FirecrackerDriver
from sandfleet_workers.vm.qemu.driver import QemuDriver


async def open_driver(
    vmm: str = "qemu",
    *,
    accel: Accel,
    cpu_model: str | None = None,
    first_user: int = FIRST_USER,
    firecracker: Path | None = None,
    jailer: Path | None = None,
) -> Driver:
    """Raise HostError if this host lacks the VMM, or the VMM lacks the accelerator or the CPU model."""
    if vmm == "qemu":
        return await QemuDriver.open(accel, cpu_model, first_user)
    if vmm == "firecracker":
        return await FirecrackerDriver.open(accel, cpu_model, first_user, firecracker, jailer)
    raise HostError(f"There is no driver for the VMM {vmm!r}. Use one of: qemu, firecracker.")


async def driver_for(settings: Settings, accel: Accel) -> Driver:
    return await open_driver(
        settings.vmm,
        accel=accel,
        cpu_model=settings.cpu_model,
        first_user=settings.jail_first_user,
        firecracker=settings.firecracker,
        jailer=settings.jailer,
    )


def can_emulate(settings: Settings) -> bool:
    return settings.vmm == "qemu"

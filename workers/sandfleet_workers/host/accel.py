"""Choose between KVM and emulation. Emulation is no security boundary, so it is never chosen silently."""

from sandfleet.errors import HostError
from sandfleet_store.runtime.settings import Settings
from sandfleet_templates.models import Kit

from ..vm.driver import Accel
from ..vm.drivers import can_emulate, driver_for
from ..vm.kvm import KvmProbe, probe_kvm

NO_EMULATION = "Firecracker runs on nothing else; QEMU can emulate"


async def try_kvm(settings: Settings, kit: Kit) -> KvmProbe:
    """With the VMM that will use it."""
    driver = None if can_emulate(settings) else await driver_for(settings, "kvm")
    return await probe_kvm(kit, settings.cache, deadline_scale=settings.deadline_scale, driver=driver)


async def choose_accel(settings: Settings, kit: Kit) -> Accel:
    if settings.accel == "tcg":
        return "tcg"
    if (probe := await try_kvm(settings, kit)).usable:
        return "kvm"
    if not can_emulate(settings):
        raise HostError(f"KVM is unusable: {probe.reason}. {NO_EMULATION}")
    raise HostError(
        f"KVM is unusable: {probe.reason}. For trusted jobs only, `--accel tcg` runs them under "
        "emulation, which is slow and not a security boundary"
    )

"""Choose between KVM and emulation. Emulation is no security boundary, so it is never chosen silently."""

from sandfleet._errors import HostError
from sandfleet_store.settings import Settings
from sandfleet_templates.parts import Kit

from .vm import Accel, probe_kvm


async def choose_accel(settings: Settings, kit: Kit) -> Accel:
    if settings.accel == "tcg":
        return "tcg"
    probe = await probe_kvm(kit, settings.cache, deadline_scale=settings.deadline_scale)
    if not probe.usable:
        raise HostError(
            f"KVM is unusable: {probe.reason}. For trusted jobs only, `--accel tcg` runs them under "
            "emulation, which is slow and not a security boundary"
        )
    return "kvm"

"""A plain QEMU machine that runs one trusted script on a disk. It serves builds, never jobs."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from sandfleet.errors import HostError
from sandfleet_templates import process, system
from sandfleet_templates.kit.kernel import BAD_TIMER, BOOT_TRIES, TIMER_CHECK, emulated_clock

EMULATION = ("-accel", "tcg", "-cpu", "max")
_ARGUMENTS = "console=ttyS0 quiet panic=-1 reboot=t pci=off mitigations=off init_on_alloc=0"


def fastest_cpu() -> Sequence[str]:
    """QEMU's options for KVM if it looks usable, else for emulation."""
    # A paravirtual KVM opens on a CPU with neither flag, but cannot run a stock kernel.
    virtualises = re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text())
    if virtualises and os.access("/dev/kvm", os.R_OK | os.W_OK):
        return ("-accel", "kvm", *EMULATION)  # QEMU takes the first accelerator that starts
    return EMULATION


def run(kernel: Path, initramfs: Path, files: Sequence[Path], on_line: Callable[[str], None]) -> list[str]:
    """Run a machine with those disks to its end, and return the last lines of its console."""
    cpu = fastest_cpu()
    # The initramfs checks before it mounts a disk, so a boot that fails the check has changed none.
    check = [] if "kvm" in cpu else [TIMER_CHECK]
    # By default a full host disk would pause the guest for ever.
    devices = [*disks(*files), "-serial", "stdio", "-global", "virtio-blk-device.werror=report"]
    for _ in range(BOOT_TRIES):
        qemu = command(kernel, initramfs, cpu=cpu, cpus=1, memory_mib=768, arguments=check)
        output = process.run([*qemu, *devices], on_line=on_line)
        if not any(BAD_TIMER in line for line in output):
            return output
    raise HostError(
        f"The build's VM booted {BOOT_TRIES} times, and each time {BAD_TIMER}. "
        "Try again when this host is less busy."
    )


def command(
    kernel: Path,
    initramfs: Path,
    *,
    cpu: Sequence[str],
    cpus: int,
    memory_mib: int,
    arguments: Sequence[str] = (),
) -> list[str]:
    """The machine without its disks and console. QEMU exits when the guest reboots or panics."""
    clock = [] if "kvm" in cpu else emulated_clock(Path("/proc/cpuinfo").read_text())
    line = " ".join([_ARGUMENTS, *clock, *arguments])
    return [
        system.program("qemu-system-x86_64"),
        *("-M", "microvm,rtc=on", "-bios", "qboot.rom", "-nodefaults", "-no-user-config", "-no-reboot"),
        *("-display", "none", *cpu, "-smp", str(cpus), "-m", str(memory_mib)),
        *("-kernel", str(kernel), "-initrd", str(initramfs), "-append", line),
    ]


def disks(*files: Path, discard_writes: bool = False) -> list[str]:
    """The options that attach raw disks as /dev/vda, /dev/vdb and so on."""
    options = []
    for number, file in enumerate(files):
        drive = (
            f"id=disk{number},if=none,format=raw,cache=unsafe,snapshot={'on' if discard_writes else 'off'}"
        )
        options += ["-drive", f"{drive},file={quote(file)}"]
        options += ["-device", f"virtio-blk-device,drive=disk{number}"]
    return options


def quote(path: Path) -> str:
    """A path as the value of one of QEMU's comma-separated options."""
    return str(path).replace(",", ",,")

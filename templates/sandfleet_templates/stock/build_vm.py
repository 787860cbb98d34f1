"""A plain QEMU machine that runs one trusted script on a disk. It serves builds, never jobs."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from sandfleet_templates import system

EMULATION = ("-accel", "tcg", "-cpu", "max")


def fastest_cpu() -> Sequence[str]:
    """QEMU's options for KVM if it looks usable, else for emulation."""
    # A paravirtual KVM opens on a CPU with neither flag, but cannot run a stock kernel.
    virtualises = re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text())
    if virtualises and os.access("/dev/kvm", os.R_OK | os.W_OK):
        return ("-accel", "kvm", *EMULATION)  # QEMU takes the first accelerator that starts
    return EMULATION


def command(kernel: Path, initramfs: Path, *, cpu: Sequence[str], cpus: int, memory_mib: int) -> list[str]:
    """The machine without its disks and console. QEMU exits when the guest reboots or panics."""
    bogomips = re.search(r"bogomips\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text())
    arguments = "console=ttyS0 quiet panic=-1 reboot=t pci=off mitigations=off init_on_alloc=0"
    if bogomips and "kvm" not in cpu:
        # An emulated guest reads the host's clock (half the BogoMIPS), and miscalibrates on a busy host.
        arguments += f" tsc_early_khz={round(float(bogomips[1]) * 500)} tsc=reliable no_timer_check"
    return [
        system.program("qemu-system-x86_64"),
        *("-M", "microvm,rtc=on", "-bios", "qboot.rom", "-nodefaults", "-no-user-config", "-no-reboot"),
        *("-display", "none", *cpu, "-smp", str(cpus), "-m", str(memory_mib)),
        *("-kernel", str(kernel), "-initrd", str(initramfs), "-append", arguments),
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

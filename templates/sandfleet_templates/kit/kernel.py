"""Prepares Debian's kernel for a microVM: its ELF, and an initramfs that mounts the first disk."""

import re
import stat
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from sandfleet.errors import HostError
from sandfleet_templates import process, system

_LZ4_LEGACY = b"\x02\x21\x4c\x18"

BAD_TIMER = "its timer was calibrated wrongly"
"""The last words of a guest whose command line has `timer_mult`, and whose kernel measured something else.

Linux measures the APIC timer against the TSC for 100 ms. If the host holds an emulated guest up meanwhile,
its sleeps last too long from then on, or it turns the timer off and they never end.
"""
TIMER_CHECK = f"timer_mult={2**32 // 16}"  # QEMU's APIC timer has 1 GHz / 16
BOOT_TRIES = 10

_INIT = """\
#!/bin/busybox sh
set -e
if [ "$timer_mult" ]; then
    /bin/busybox mount -t proc proc /root
    /bin/busybox awk '/^Clock Event Device: lapic/ {{ found = 1 }}
        found && $1 == "mult:" {{ mult = $2; exit }}
        END {{ exit !(mult > right / 4 && mult < right * 1.5) }}' right="$timer_mult" /root/timer_list ||
        {{ echo {bad_timer}; exit 1; }}
    /bin/busybox umount /root
fi
for module in {modules}; do /bin/busybox insmod /$module; done
/bin/busybox mount -t devtmpfs dev /dev
/bin/busybox mount -t ext4 -o {mode} /dev/vda /root
/bin/busybox mount -o move /dev /root/dev
/bin/busybox mount -t proc proc /root/proc
/bin/busybox mount -t sysfs sys /root/sys
exec /bin/busybox switch_root /root {command}
"""


def emulated_clock(cpuinfo: str) -> list[str]:
    """Words for the command line of an emulated guest, given the host's /proc/cpuinfo.

    The guest reads the host's own TSC, and calibrating that fails on a busy host. On x86, BogoMIPS are twice
    its rate, whatever the CPU's present frequency.
    """
    match = re.search(r"^bogomips\s*: ([\d.]+)", cpuinfo, re.MULTILINE)
    rate = [f"tsc_early_khz={round(float(match[1]) * 500)}"] if match else []
    return ["no_timer_check", "tsc=reliable", *rate]


def unpack(bzimage: Path, elf: Path) -> None:
    """Write the ELF inside a compressed kernel, which boots without decompressing itself first."""
    data = bzimage.read_bytes()
    # The x86 boot protocol gives the number of set-up sectors, and the payload's place after them.
    offset, length = struct.unpack_from("<II", data, 0x248)
    start = (data[0x1F1] + 1) * 512 + offset
    payload = data[start : start + length - 4]  # the kernel's build appends the unpacked size
    if not payload.startswith(_LZ4_LEGACY):
        raise HostError(f"The kernel {bzimage.name} is not packed with LZ4 as expected. Upgrade Sandfleet.")
    packed = elf.with_suffix(".lz4")
    packed.write_bytes(payload)
    process.run([system.program("lz4"), "-d", "-q", packed, elf])
    packed.unlink()


def load_order(modules: Path, wanted: Sequence[str]) -> list[Path]:
    """The files of the wanted modules, each after those it needs. Built-in modules have none."""
    needs: dict[str, list[str]] = {}
    for line in (modules / "modules.builtin").read_text().splitlines():
        needs[_module_name(line)] = []
    for line in (modules / "modules.dep").read_text().splitlines():
        file, _, others = line.partition(":")
        needs[_module_name(file)] = [*reversed(others.split()), file]
    if missing := [name for name in wanted if name not in needs]:
        raise HostError(f"The kernel {modules.name} lacks the module {missing[0]}. Upgrade Sandfleet.")
    return [modules / file for file in dict.fromkeys(file for name in wanted for file in needs[name])]


def initramfs(busybox: Path, modules: Sequence[Path], command: str, writable: bool) -> bytes:
    """An archive whose init loads `modules`, makes /dev/vda the root, and runs `command` there as PID 1.

    It is not compressed, as unpacking is slow under emulation.
    """
    names, mode = " ".join(module.name for module in modules), "rw" if writable else "ro"
    init = _INIT.format(modules=names, mode=mode, command=command, bad_timer=BAD_TIMER)
    members = [
        *((folder, stat.S_IFDIR | 0o755, b"") for folder in ("bin", "dev", "root")),
        ("init", stat.S_IFREG | 0o755, init.encode()),
        ("bin/busybox", stat.S_IFREG | 0o755, busybox.read_bytes()),
        *((module.name, stat.S_IFREG | 0o644, module.read_bytes()) for module in modules),
    ]
    return b"".join(_cpio(members))


def _module_name(file: str) -> str:
    return Path(file).name.partition(".")[0].replace("-", "_")


def _cpio(members: Sequence[tuple[str, int, bytes]]) -> Iterator[bytes]:
    for inode, (name, mode, data) in enumerate([*members, ("TRAILER!!!", 0, b"")], start=1):
        fields = (inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
        header = ("070701" + "".join(f"{field:08x}" for field in fields) + name + "\0").encode()
        for part in (header, data):
            yield part + bytes(-len(part) % 4)

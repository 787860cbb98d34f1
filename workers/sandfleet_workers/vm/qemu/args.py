"""QEMU's command line. A snapshot loads only into the very machine that saved it."""

import json
import re
from collections.abc import Mapping, Sequence

from sandfleet_templates.agent.boot.network import GUEST_MAC
from sandfleet_templates.kit import kernel
from sandfleet_workers.vm.driver import Accel, Shape
from sandfleet_workers.vm.layout import DISK, IMAGE, INITRAMFS, INSERTED, KERNEL, MEMORY, TOOLS, VOLUMES
from sandfleet_workers.vm.spare import SPARE_SIZE

OVERLAY = "overlay"
CONSOLE = "console"
SPARE = "spare"
# Where the host merges equal pages, a guest can time its writes to learn what other guests have in memory.
NO_PAGE_MERGING = ("-machine", "mem-merge=off")
# MiB. Node.js alone needs more than 64, and would otherwise be translated anew at each start.
TRANSLATED_CODE = 192

Served = Mapping[str, int]
"""For each lazy drive, the descriptor on which QEMU reaches its server."""

# No file can have this name. So QEMU gets the read-only descriptor that seccomp gives it, or nothing.
_ON_STDIN = "/dev/null/stdin"
_UNSAFE = {"no-flush": True}  # until the VM becomes a sandbox: a job's disk need not outlive the host


def control(fd: int) -> list[str]:
    return [
        *("-nodefaults", "-no-user-config", "-display", "none"),
        *("-chardev", f"socket,id=qmp,fd={fd}", "-mon", "chardev=qmp,mode=control"),
    ]


def machine(accel: Accel, cpu_model: str, shape: Shape, translated: int = 64) -> list[str]:
    """Snapshots name their platform by a hash of this, with the default for `translated`."""
    return [
        # The default firmware of QEMU 10 often crashes the kernel. The two migration settings let the
        # output of xen-save-devices-state load as an incoming migration.
        *("-M", "microvm,rtc=on,memory-backend=ram,suppress-vmdesc=on", "-bios", "qboot.rom"),
        *("-global", "migration.send-configuration=off"),
        # The devices of a stopped guest must stand still, for a capture to see that nothing has moved.
        *("-rtc", "clock=vm"),
        *("-accel", f"tcg,tb-size={translated}" if accel == "tcg" else "kvm"),
        *("-cpu", cpu_model, "-smp", str(shape.cpus), "-m", f"{shape.memory}M"),
        *("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny"),
        # QEMU outlives its guest, so that the console can still be asked why the guest went down.
        *("-action", "reboot=shutdown,shutdown=pause"),
        *("-chardev", f"ringbuf,id={CONSOLE},size=16384", "-serial", f"chardev:{CONSOLE}"),
    ]


def cpu(accel: Accel, cpu_model: str) -> str:
    """Without features that an operator has not named, and that no snapshot needs.

    Nested virtualisation lets a guest reach far more of the host's kernel. And told that `rep movsb` is
    fast, a guest copies with it, which emulation does byte by byte.
    """
    named = {re.sub(r"^[+-]|=.*", "", feature) for feature in cpu_model.split(",")[1:]}
    unwanted = ("vmx", "svm", *(("erms", "fsrm") if accel == "tcg" else ()))
    return ",".join([cpu_model, *(f"{feature}=off" for feature in unwanted if feature not in named)])


def devices(channel_fd: int, served: Served, *, inserted: bool = False) -> list[str]:
    arguments = [
        *_blockdev(read_only(TOOLS, _file(TOOLS))),
        *_blockdev(read_only(IMAGE, _file(IMAGE, served))),
        *_blockdev({"driver": "null-co", "node-name": "blank", "size": SPARE_SIZE, "read-zeroes": True}),
        *_blockdev(
            read_only(
                SPARE,
                _file(VOLUMES, served) if VOLUMES in served else _file(INSERTED) if inserted else "blank",
            )
        ),
    ]
    for drive in (TOOLS, IMAGE, DISK, SPARE):
        # An error on the host's side stops the VM, and never reaches the job. Only the guest is to blame
        # for a write to a read-only drive.
        on_write_error = "stop" if drive == DISK else "report"
        options = f"id={drive},drive={drive},rerror=stop,werror={on_write_error}"
        arguments += ["-device", f"virtio-blk-device,{options}"]
    return [
        *arguments,
        *("-chardev", f"socket,id=agent,fd={channel_fd}", "-device", "virtio-serial-device,max_ports=2"),
        *("-device", "virtserialport,chardev=agent,name=sandfleet"),
    ]


def nic(tap_fd: int) -> list[str]:
    # Without vhost, QEMU alone writes to the guest's memory, and takes no packet while the guest is stopped.
    # What a guest may offload must not depend on the host's kernel, or its snapshot would not move.
    options = f"mac={GUEST_MAC},guest_ufo=off,host_ufo=off,guest_announce=off"
    return ["-netdev", f"tap,id=nic,fd={tap_fd}", "-device", f"virtio-net-device,netdev=nic,{options}"]


def boot(shape: Shape, command_line: str, *, savable: bool) -> list[str]:
    backend = f"file,mem-path={MEMORY},share=on" if savable else "ram"
    return [
        *("-object", f"memory-backend-{backend},id=ram,size={shape.memory}M"),
        *("-kernel", KERNEL, "-initrd", INITRAMFS, "-append", command_line),
    ]


def balloon() -> list[str]:
    """Takes back what the guest frees. It comes last, so that a snapshot without one still loads."""
    return ["-device", "virtio-balloon-device,free-page-reporting=on"]


def restore(shape: Shape, memory: str = _ON_STDIN) -> list[str]:
    return [
        *("-object", f"memory-backend-file,mem-path={memory},share=off,id=ram,size={shape.memory}M"),
        *("-S", "-incoming", "defer"),
    ]


def disk(sealed: Sequence[str], served: Served) -> list[str]:
    if not sealed:
        return _blockdev(raw_disk() | {"cache": _UNSAFE})
    arguments = _blockdev(read_only(sealed_node(0), _file(sealed[0])))
    for index, name in enumerate(sealed[1:], 1):
        arguments += _blockdev(layer(sealed_node(index), name, sealed_node(index - 1), served))
    return arguments + _blockdev(overlay(DISK, OVERLAY, sealed_node(len(sealed) - 1)))


def raw_disk() -> dict[str, object]:
    return {"driver": "raw", "node-name": DISK, "file": _file(DISK)}


def sealed_node(index: int) -> str:
    return f"sealed-{index}"


def layer(node: str, name: str, backing: object, served: Served | None = None) -> dict[str, object]:
    file = _file(name, served)
    return {"driver": "qcow2", "node-name": node, "read-only": True, "file": file, "backing": backing}


def overlay(node: str, name: str, backing: str | None) -> dict[str, object]:
    file = _file(name) | {"node-name": f"{node}-file"}
    return {"driver": "qcow2", "node-name": node, "file": file, "backing": backing, "cache": _UNSAFE}


def kernel_command_line(accel: Accel, cpuinfo: str) -> str:
    words = ["console=ttyS0", "loglevel=1", "panic=-1", "reboot=t", "pci=off", "cryptomgr.notests"]
    words.append("init_on_free=0")  # or it would take the pages that it has reported free for zeros
    if accel == "tcg":
        # Emulation is no security boundary, so hardening only costs time. Translated code is found by
        # its virtual address: with random addresses each command would translate its libraries anew.
        words += ["mitigations=off", "init_on_alloc=0", "norandmaps"]
        # Each clone holds its own translation of all that these would add to a system call.
        words += ["lsm=landlock,yama", "audit=0", "randomize_kstack_offset=off", "hardened_usercopy=off"]
        words += [*kernel.emulated_clock(cpuinfo), kernel.TIMER_CHECK]
    return " ".join(words)


def read_only(node: str, file: object) -> dict[str, object]:
    return {"driver": "raw", "node-name": node, "read-only": True, "file": file}


def spare_content(name: str) -> dict[str, object]:
    return {**_file(name), "node-name": name, "read-only": True}


def served_volumes() -> dict[str, object]:
    """On the descriptor that QEMU has been given under this name."""
    return {
        "driver": "nbd",
        "server": {"type": "fd", "str": VOLUMES},
        "node-name": VOLUMES,
        "read-only": True,
    }


def _file(name: str, served: Served | None = None) -> dict[str, object]:
    if served and name in served:
        return {"driver": "nbd", "server": {"type": "fd", "str": str(served[name])}}
    return {"driver": "file", "filename": name, "locking": "off"}


def _blockdev(options: dict[str, object]) -> list[str]:
    return ["-blockdev", json.dumps(options)]

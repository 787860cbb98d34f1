"""Sets up the system that commands see: the image under a writable layer, in namespaces of its own.

The agent stays outside the image's PID namespace, out of reach of its signals. It does join the image's
mount namespace for good, so that paths mean the same to it as to a command.
"""

import contextlib
import os
import signal
import sys
from typing import NamedTuple

from .. import messages
from ..system import kernel, workspace
from . import devices, limits, network
from .devices import MODULES
from .identity import GuestIdentity
from .init_layer import KERNEL_FOLDERS, InitLayer, resolve
from .scratch import Scratch

IMAGE_DRIVE, WRITABLE_DRIVE, SPARE_DRIVE = "/dev/vdb", "/dev/vdc", "/dev/vdd"

_IMAGE, _LAYER, _UPPER, _ROOT = "/run/image", "/run/layer", "/run/disk/upper", "/run/root"
_MOUNT_TABLE = "/proc/mounts"
_PF_DYING = 0x404  # PF_EXITING and PF_SIGNALED


class Init:
    """PID 1 of the image: its systemd, or else a process that only lets the kernel reap orphans."""

    def __init__(self, systemd: bytes | None) -> None:
        ready, started = os.pipe()
        idle, self._release_fd = os.pipe()
        self._waits = bool(systemd)
        self.pid = os.fork()
        if self.pid == 0:
            # Only a process inside the namespace can mount its /proc.
            kernel.mount("proc", f"{_ROOT}/proc", "proc", kernel.MS_NOSUID | kernel.MS_NODEV)
            if systemd:
                _exec_systemd(systemd, started, idle)
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            os.dup2(idle, 0)
            os.execve("/bin/busybox", ["busybox", "cat"], {})
        os.close(started)
        os.read(ready, 1)
        os.close(ready)
        os.close(idle)
        self.pidfd = os.pidfd_open(self.pid)
        self._proc = os.open("/proc", os.O_RDONLY)
        self._stat = os.open(f"/proc/{self.pid}/stat", os.O_RDONLY)
        if not systemd:  # whose services would inherit this
            # An OOM kill that comes just after its victim has died would take this process, and the guest.
            kernel.write(f"/proc/{self.pid}/oom_score_adj", b"-1000")

    def release(self) -> None:
        """The image is the root by now."""
        os.write(self._release_fd, b"\n" * self._waits)

    def inner_pid(self, pid: int) -> int:
        """A child's id as the programs beside it see that: the one in its innermost PID namespace."""
        status = kernel.read(f"{pid}/status", self._proc)
        return int(status.partition(b"\nNSpid:")[2].partition(b"\n")[0].split()[-1])

    def is_dying(self) -> bool:
        """In a PID namespace, reboot(2) kills init, but its caller exits with 0 before init is gone."""
        fields = os.pread(self._stat, 1024, 0).split()
        return bool(int(fields[8]) & _PF_DYING or int(fields[30]) & 1 << signal.SIGKILL - 1)

    def cause_of_death(self) -> str:
        causes = {-signal.SIGHUP: "the guest rebooted", -signal.SIGINT: "the guest powered off"}
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return causes.get(code, "the guest's init process ended")


def _exec_systemd(path: bytes, started: int, release_fd: int) -> None:
    """As in a container, it sees and manages only a cgroup of its own."""
    try:
        os.mkdir(group := "/sys/fs/cgroup/commands/system")
        kernel.write(f"{group}/cgroup.procs", b"0")
        kernel.unshare(kernel.CLONE_NEWCGROUP)
        kernel.mount("cgroup2", f"{_ROOT}/sys/fs/cgroup", "cgroup2")
        os.close(started)
        os.read(release_fd, 1)
        null = os.open("/dev/null", os.O_RDWR)
        for fd in range(3):
            os.dup2(null, fd)
        os.execve(path, [path, b"systemd.mask=console-getty.service"], {"container": "sandfleet"})
    except OSError as error:
        print(f"cannot start systemd: {error}", flush=True)
    finally:
        os._exit(1)


def prepare() -> None:
    """Do what needs no image."""
    os.umask(0o022)
    kernel.keep_heap(4 * messages.WINDOW)
    kernel.mount("tmpfs", "/run", "tmpfs", options="mode=755")
    limits.apply()
    network.bring_up()


class BootedImage(NamedTuple):
    init: Init
    identity: GuestIdentity
    layer: InitLayer
    upper: int  # a descriptor of the folder that has all changes to the image
    scratch: Scratch


def enter_image() -> BootedImage:
    kernel.unshare(kernel.CLONE_NEWNS | kernel.CLONE_NEWPID)
    kernel.mount("", "/", flags=kernel.MS_REC | kernel.MS_PRIVATE)
    _mount_drives()
    is_kept_disk, module_links = bool(os.listdir(_UPPER)), devices.module_links()
    layer, etc = InitLayer(_IMAGE, _LAYER), resolve(_IMAGE, "/etc") or "/etc"
    identity = GuestIdentity(layer, _IMAGE, etc)
    _fill(layer, etc, module_links)
    _mount_root()
    devices.mount_under(_ROOT)
    systemd = kernel.read(marker) if os.path.isfile(marker := _IMAGE + messages.SYSTEMD) else None
    resolver = _mount_from_memory("resolv.conf")
    os.write(resolver, f"nameserver {network.GATEWAY}\n".encode() * network.has_nic())
    os.close(resolver)
    machine_id = _mount_from_memory("machine-id")
    if not systemd:  # whose journal is found by the machine id that it booted with, so clones keep that
        os.dup2(machine_id, identity.machine_id, inheritable=False)
        kernel.mount("/sys/fs/cgroup", f"{_ROOT}/sys/fs/cgroup", flags=kernel.MS_BIND)
    os.close(machine_id)
    workspace.inspect_image(_IMAGE)
    upper = os.open(_UPPER, os.O_RDONLY)
    init, scratch = Init(systemd), Scratch()
    kernel.replace_root(_ROOT)
    # From here on Python's own paths lead into the image, from which nothing may ever be imported.
    sys.meta_path.clear()
    if is_kept_disk:
        _replace_hidden(module_links)
    init.release()
    return BootedImage(init, identity, layer, upper, scratch)


def _mount_drives() -> None:
    for folder in (_IMAGE, _LAYER, "/run/disk", _ROOT):
        os.mkdir(folder)
    kernel.mount(IMAGE_DRIVE, _IMAGE, "ext4", kernel.MS_RDONLY)
    # The drive is sparse and reads as zeros, so its inode tables need no clearing.
    kernel.mount(WRITABLE_DRIVE, "/run/disk", "ext4", kernel.MS_NOATIME, "noinit_itable")
    for folder in (_UPPER, "/run/disk/work"):
        os.makedirs(folder, exist_ok=True)


def _fill(layer: InitLayer, etc: str, module_links: dict[str, str]) -> None:
    """Add the mount points, and what a running machine has but a build's step under Docker has not."""
    for folder in KERNEL_FOLDERS:
        layer.add_folder(folder)
    for name in ("resolv.conf", "machine-id"):
        os.close(layer.add_file(f"{etc}/{name}"))
    if not os.path.islink(f"{_IMAGE}{etc}/mtab"):  # a file would list the mounts of the image's builder
        layer.add_optional_link(f"{etc}/mtab", _MOUNT_TABLE)
    if tmp := resolve(_IMAGE, "/tmp"):
        layer.add_folder(tmp, optional=True)
        layer.set_mode(tmp, 0o1777)
    if (modules := resolve(_IMAGE, MODULES)) and not os.path.exists(f"{_IMAGE}{modules}/kernel"):
        for name, target in module_links.items():
            layer.add_optional_link(f"{modules}/{name}", target)
    layer.restore_times()


def _mount_root() -> None:
    # xino puts a layer's number in the top bits of its inode numbers. Two more layers make it use three bits,
    # which keeps the image's numbers below 2**63. Bun, SQLite and others take them for signed.
    for folder in (empty := ("/run/empty1", "/run/empty2")):
        os.mkdir(folder)
        kernel.mount("tmpfs", folder, "tmpfs")
    layers = f"lowerdir={':'.join([_LAYER, _IMAGE, *empty])},upperdir={_UPPER},workdir=/run/disk/work"
    # Without redirect_dir, renaming one of the image's folders fails with EXDEV. Without xino, each file
    # shows the device of its layer, and `du -x` takes it for another file system's.
    kernel.mount("overlay", _ROOT, "overlay", kernel.MS_NOATIME, f"{layers},redirect_dir=on,xino=on")
    os.makedirs(f"{_ROOT}/proc", exist_ok=True)


def _mount_from_memory(name: str) -> int:
    """Cover a file in /etc with an empty one, which no package's script can replace. Return that."""
    fd = os.open(f"/run/{name}", os.O_WRONLY | os.O_CREAT, 0o644)
    if etc := resolve(_ROOT, "/etc"):  # on a kept disk, a command may have removed or replaced anything
        with contextlib.suppress(OSError):
            if os.path.islink(path := f"{_ROOT}{etc}/{name}"):
                os.unlink(path)
            if not os.path.exists(path):
                os.makedirs(_ROOT + etc, exist_ok=True)
                os.mknod(path, 0o644)
            kernel.mount(f"/run/{name}", path, flags=kernel.MS_BIND)
    return fd


def _replace_hidden(module_links: dict[str, str]) -> None:
    """A folder that was made in an earlier boot hides what the layer now has at its path."""
    links = {f"{MODULES}/{name}": target for name, target in module_links.items()}
    for path, target in (links | {"/etc/mtab": _MOUNT_TABLE}).items():
        with contextlib.suppress(OSError):
            if not os.path.lexists(path):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.symlink(target, path)
    with contextlib.suppress(OSError):
        os.mkdir("/tmp")
        os.chmod("/tmp", 0o1777)

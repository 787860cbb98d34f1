"""Sets up the system that commands see: the image under a writable layer, in namespaces of its own.

The agent stays outside the image's PID namespace, out of reach of its signals. It does join the image's
mount namespace for good, so that paths mean the same to it as to a command.
"""

import contextlib
import os
import resource
import signal
import stat
import sys
from typing import NamedTuple

from .. import messages
from . import kernel, network, workspace

IMAGE_DRIVE, WRITABLE_DRIVE, SPARE_DRIVE = "/dev/vdb", "/dev/vdc", "/dev/vdd"

MODULES = f"/lib/modules/{os.uname().release}"

_ROOT = "/run/root"
_MODULES_STAGING = "/dev/.modules"
# Opening one of these loads its module. udev would make them.
_ON_DEMAND = {"loop-control": 237, "net/tun": 200, "fuse": 229}
_PF_DYING = 0x404  # PF_EXITING and PF_SIGNALED
_LOCALHOST = b"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n"


class IdentityFiles(NamedTuple):
    """Descriptors of the image's files that tell one machine from another."""

    hosts: int  # appends
    machine_id: int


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
        self._stat = os.open(f"/proc/{self.pid}/stat", os.O_RDONLY)
        if not systemd:  # whose services would inherit this
            # An OOM kill that comes just after its victim has died would take this process, and the guest.
            kernel.write(f"/proc/{self.pid}/oom_score_adj", b"-1000")

    def release(self) -> None:
        """The image is the root by now."""
        os.write(self._release_fd, b"\n" * self._waits)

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
    kernel.mount("tmpfs", "/run", "tmpfs", options="mode=755")
    # A command's cgroup limits its processes. The defaults follow the memory size, and would come first.
    kernel.write("/proc/sys/kernel/threads-max", b"1000000")
    resource.setrlimit(resource.RLIMIT_NPROC, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    resource.setrlimit(resource.RLIMIT_NOFILE, (65536, 1048576))
    network.bring_up()


def enter_image() -> tuple[Init, IdentityFiles, int]:
    """The last is a descriptor of the folder that has all changes to the image."""
    kernel.unshare(kernel.CLONE_NEWNS | kernel.CLONE_NEWPID)
    kernel.mount("", "/", flags=kernel.MS_REC | kernel.MS_PRIVATE)
    _mount_root()
    _mount_devices()
    systemd = kernel.read(marker) if os.path.isfile(marker := f"/run/image{messages.SYSTEMD}") else None
    identity = _mount_identity()
    if systemd:  # its journal is found by the machine id that it booted with, so clones keep that
        identity = identity._replace(machine_id=os.memfd_create("machine-id"))
    else:
        kernel.mount("/sys/fs/cgroup", f"{_ROOT}/sys/fs/cgroup", flags=kernel.MS_BIND)
    if network.has_nic():
        resolver = _mount_from_memory("resolv.conf", 0)[0]
        os.write(resolver, f"nameserver {network.GATEWAY}\n".encode())
        os.close(resolver)
    workspace.inspect_image("/run/image")
    upper = os.open("/run/disk/upper", os.O_RDONLY)
    os.mkdir(_ROOT + _MODULES_STAGING)
    kernel.mount(MODULES, _ROOT + _MODULES_STAGING, flags=kernel.MS_BIND)
    init = Init(systemd)
    kernel.replace_root(_ROOT)
    # From here on Python's own paths lead into the image, from which nothing may ever be imported.
    sys.meta_path.clear()
    if not os.path.lexists("/tmp"):
        os.mkdir("/tmp")
    if os.path.isdir("/tmp") and os.stat("/tmp").st_mode & 0o7777 != 0o1777:
        os.chmod("/tmp", 0o1777)
    # Only now do the image's links, such as /lib, lead where they should.
    with contextlib.suppress(OSError):
        os.makedirs(MODULES, exist_ok=True)
        kernel.mount(_MODULES_STAGING, MODULES, flags=kernel.MS_MOVE)
        os.rmdir(_MODULES_STAGING)
    init.release()
    return init, identity, upper


def _mount_root() -> None:
    for folder in ("/run/image", "/run/disk", _ROOT):
        os.mkdir(folder)
    kernel.mount(IMAGE_DRIVE, "/run/image", "ext4", kernel.MS_RDONLY)
    # The drive is sparse and reads as zeros, so its inode tables need no clearing.
    kernel.mount(WRITABLE_DRIVE, "/run/disk", "ext4", kernel.MS_NOATIME, "noinit_itable")
    for folder in ("/run/disk/upper", "/run/disk/work"):
        os.makedirs(folder, exist_ok=True)
    # Without redirect_dir, renaming one of the image's folders fails with EXDEV.
    layers = "lowerdir=/run/image,upperdir=/run/disk/upper,workdir=/run/disk/work,redirect_dir=on"
    kernel.mount("overlay", _ROOT, "overlay", kernel.MS_NOATIME, layers)
    for name in ("proc", "sys", "dev", "etc"):
        os.makedirs(f"{_ROOT}/{name}", exist_ok=True)


def _mount_devices() -> None:
    for path, kind, options in (
        ("sys", "sysfs", ""),
        ("dev", "devtmpfs", ""),
        ("dev/pts", "devpts", "gid=5,mode=620,ptmxmode=666"),
        ("dev/shm", "tmpfs", "mode=1777"),
        ("dev/mqueue", "mqueue", ""),
    ):
        os.makedirs(f"{_ROOT}/{path}", exist_ok=True)
        kernel.mount(kind, f"{_ROOT}/{path}", kind, kernel.MS_NOSUID, options)
    os.makedirs(f"{_ROOT}/dev/net", exist_ok=True)
    for name, minor in _ON_DEMAND.items():
        with contextlib.suppress(FileExistsError):
            os.mknod(f"{_ROOT}/dev/{name}", stat.S_IFCHR | 0o600, os.makedev(10, minor))
    for name, target in (("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")):
        with contextlib.suppress(FileExistsError):
            os.symlink(f"/proc/self/fd{target}", f"{_ROOT}/dev/{name}")


def _mount_identity() -> IdentityFiles:
    """Keep these files in memory, so that naming a clone neither needs its disk nor ends up on it."""
    hosts, own = _mount_from_memory("hosts", os.O_APPEND)
    os.write(hosts, _LOCALHOST + own + b"\n")
    return IdentityFiles(hosts, _mount_from_memory("machine-id", 0)[0])


def _mount_from_memory(name: str, flags: int) -> tuple[int, bytes]:
    """Cover a file in /etc with an empty one. Return a descriptor of that, and the content that it hides."""
    path = f"{_ROOT}/etc/{name}"
    if os.path.islink(path):
        os.unlink(path)
    with open(os.open(path, os.O_RDONLY | os.O_CREAT, 0o644), "rb") as file:
        hidden = file.read(1 << 20)
    fd = os.open(f"/run/{name}", os.O_WRONLY | os.O_CREAT | flags, 0o644)
    kernel.mount(f"/run/{name}", path, flags=kernel.MS_BIND)
    return fd, hidden

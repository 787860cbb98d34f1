"""Mounts /sys and /dev, and makes in /dev what udev would."""

import contextlib
import os
import stat

from ..system import kernel

MODULES = f"/lib/modules/{os.uname().release}"
MODULES_MOUNT = "/dev/.modules"  # MODULES has only links to it, so that a command can remove or add to that

_MOUNTS = (
    ("sys", "sysfs", kernel.MS_NODEV, ""),
    ("dev", "devtmpfs", 0, ""),
    ("dev/pts", "devpts", 0, "gid=5,mode=620,ptmxmode=666"),
    ("dev/shm", "tmpfs", kernel.MS_NODEV, "mode=1777"),
    ("dev/mqueue", "mqueue", kernel.MS_NODEV, ""),
)
_FOR_ALL_USERS = ("fuse", "net/tun")
_LINKS = {
    "core": "/proc/kcore",
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
}


def mount_under(root: str) -> None:
    for path, kind, flags, options in _MOUNTS:
        os.makedirs(f"{root}/{path}", exist_ok=True)
        kernel.mount(kind, f"{root}/{path}", kind, kernel.MS_NOSUID | flags, options)
    os.mkdir(root + MODULES_MOUNT)
    kernel.mount(MODULES, root + MODULES_MOUNT, flags=kernel.MS_BIND)
    _make_static_nodes(f"{root}/dev")
    for name in _FOR_ALL_USERS:
        os.chmod(f"{root}/dev/{name}", 0o666)
    for name, target in _LINKS.items():
        os.symlink(target, f"{root}/dev/{name}")


def module_links() -> dict[str, str]:
    """The names in MODULES, each with its target."""
    return {name: f"{MODULES_MOUNT}/{name}" for name in os.listdir(MODULES)}


def _make_static_nodes(dev: str) -> None:
    """Opening one of these loads its module. Each has a line such as `tun net/tun c10:200`."""
    for line in kernel.read(f"{MODULES}/modules.devname").decode().splitlines():
        if not line.startswith("#"):
            _, name, number = line.split()
            kind = stat.S_IFCHR if number[0] == "c" else stat.S_IFBLK
            os.makedirs(os.path.dirname(f"{dev}/{name}"), exist_ok=True)
            with contextlib.suppress(FileExistsError):
                os.mknod(f"{dev}/{name}", kind | 0o600, os.makedev(*map(int, number[1:].split(":"))))

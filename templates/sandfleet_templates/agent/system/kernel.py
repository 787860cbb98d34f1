"""System calls that Python 3.11 does not wrap, and access to the kernel's small files."""

import ctypes
import os

CLONE_FS = 0x00000200
CLONE_NEWNS = 0x00020000
CLONE_NEWCGROUP = 0x02000000
CLONE_NEWUTS = 0x04000000
CLONE_NEWIPC = 0x08000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000
MS_RDONLY = 1
MS_NOSUID = 2
MS_NODEV = 4
MS_NOATIME = 1 << 10
MS_BIND = 1 << 12
MS_REC = 1 << 14
MS_PRIVATE = 1 << 18
_MNT_DETACH = 2
_SYS_FSCONFIG, _SYS_FSPICK = 431, 433
_SET_FLAG, _SET_STRING, _RECONFIGURE = 0, 1, 7
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

libc = ctypes.CDLL(None, use_errno=True)


def check(result: int, subject: str) -> None:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), subject)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    check(libc.mount(*names, ctypes.c_ulong(flags), options.encode()), target)


def set_mount_option(folder: int, root: str, name: str, value: str = "") -> None:
    """Of the file system whose root is at that path from `folder`. No mount namespace need show it."""
    check(context := libc.syscall(_SYS_FSPICK, folder, root.encode(), 0), name)
    try:
        command = _SET_STRING if value else _SET_FLAG
        check(libc.syscall(_SYS_FSCONFIG, context, command, name.encode(), value.encode() or None, 0), name)
        check(libc.syscall(_SYS_FSCONFIG, context, _RECONFIGURE, None, None, 0), name)
    finally:
        os.close(context)


def unmount(target: str) -> None:
    check(libc.umount2(os.fsencode(target), _MNT_DETACH), target)


def unshare(flags: int) -> None:
    check(libc.unshare(flags), "unshare")


def setns(namespace: int) -> None:
    check(libc.setns(namespace, 0), "setns")


def sync_file_system(fd: int) -> None:
    check(libc.syncfs(fd), "syncfs")


def replace_root(folder: str) -> None:
    """Make a mount the root of this mount namespace, and drop the old root from it."""
    os.chdir(folder)
    check(libc.pivot_root(b".", b"."), folder)
    check(libc.umount2(b".", _MNT_DETACH), folder)
    os.chdir("/")


def keep_heap(size: int) -> None:
    """Or malloc would give each large buffer back to the kernel, and the next would fault it in again."""
    for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
        libc.mallopt(option, size)


def read(path: str, folder: int | None = None, most: int = 8192) -> bytes:
    fd = os.open(path, os.O_RDONLY, dir_fd=folder)
    try:
        return os.read(fd, most)
    finally:
        os.close(fd)


def write(path: str, value: bytes, folder: int | None = None) -> None:
    fd = os.open(path, os.O_WRONLY, dir_fd=folder)
    try:
        os.write(fd, value)
    finally:
        os.close(fd)


def counter(text: bytes, name: bytes) -> int:
    """Return the number after `name` in a file such as /proc/meminfo."""
    words = text.split()
    return int(words[words.index(name) + 1])

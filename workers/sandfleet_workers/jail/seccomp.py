"""The system calls that no jailed program may make, as a BPF program for x86-64. A VMM adds its own."""

import errno
import os
import socket
import struct
from functools import cache

from sandfleet_workers.jail.spawner_main import install_filter

# fmt: off
_REFUSED = {
    "socket": 41, "connect": 42, "bind": 49, "listen": 50,
    "ptrace": 101, "process_vm_readv": 310, "process_vm_writev": 311, "kcmp": 312, "pidfd_getfd": 438,
    "link": 86, "linkat": 265, "symlink": 88, "symlinkat": 266, "mknod": 133, "mknodat": 259,
    "mount": 165, "umount2": 166, "pivot_root": 155, "chroot": 161, "unshare": 272, "setns": 308,
    "open_tree": 428, "move_mount": 429, "fsopen": 430, "fspick": 433, "mount_setattr": 442,
    "name_to_handle_at": 303, "open_by_handle_at": 304, "fanotify_init": 300, "quotactl": 179,
    "add_key": 248, "request_key": 249, "keyctl": 250,
    "bpf": 321, "perf_event_open": 298, "modify_ldt": 154, "syslog": 103,
    "splice": 275, "vmsplice": 278, "msgget": 68, "mq_open": 240,
}
# fmt: on
_ABSENT = {"io_uring_setup": 425, "clone3": 435}  # programs then fall back on calls that a filter can inspect
# The first five are of no use once the jailer has given up root. Its VMM listens, but connects to nothing.
_FOR_JAILER = {"mount", "umount2", "pivot_root", "mknod", "mknodat", "unshare", "socket", "bind", "listen"}
_CLONE, _OPENAT, _IOCTL, _FALLOCATE, _USERFAULTFD = 56, 257, 16, 285, 323
_NEW_MOUNTS, _IOCTL_TYPE, _OF_USERFAULTFD = 0x20000, 0xFF00, 0xAA00
_NEW_NAMESPACES = 0x7E020000
_X86_64, _X32_CALLS = 0xC000003E, 0x40000000

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_OF, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_KILL, _ERRNO, _ONLY_IF_TRACED, _ALLOW = 0x80000000, 0x00050000, 0x7FF00000, 0x7FFF0000


@cache
def program(*, read_write_is_stdin: bool, for_jailer: bool = False) -> bytes:
    """For `read_write_is_stdin`, see `_read_write_is_stdin`."""
    steps = [
        _step(_LOAD, _ARCHITECTURE),
        _step(_IF_EQUAL, _X86_64, skip_if_so=1),
        _step(_RETURN, _KILL),
        _step(_LOAD, _NUMBER),
        *_answer(_IF_AT_LEAST, _X32_CALLS, errno.ENOSYS),
        # The worker makes this call in a VMM's name, to learn which pages its guest writes.
        _step(_IF_EQUAL, _USERFAULTFD, skip_if_not=1),
        _step(_RETURN, _ONLY_IF_TRACED),
    ]
    for calls, code in ((_REFUSED, errno.EPERM), (_ABSENT, errno.ENOSYS)):
        for name, number in calls.items():
            if not (for_jailer and name in _FOR_JAILER):
                steps += _answer(_IF_EQUAL, number, code)
    if for_jailer:
        steps += _by_argument(_REFUSED["unshare"], 0, _only(_NEW_MOUNTS))
        steps += _by_argument(_REFUSED["socket"], 0, _only(socket.AF_UNIX))
    # Through /dev/userfaultfd, or on a copy of the descriptor that the worker has had it make.
    refusal = _answer(_IF_EQUAL, _OF_USERFAULTFD, errno.EPERM)
    steps += _by_argument(_IOCTL, 1, [_step(_AND, _IOCTL_TYPE), *refusal])
    steps += _by_argument(_CLONE, 0, _answer(_IF_ANY_OF, _NEW_NAMESPACES, errno.EPERM))
    if read_write_is_stdin:
        steps += _read_write_is_stdin()
    return b"".join([*steps, _step(_RETURN, _ALLOW)])


def redirect_this_thread() -> None:
    """Give it and all that it starts `read_write_is_stdin` alone, for good. That needs no privilege."""
    steps = [_step(_LOAD, _NUMBER), *_read_write_is_stdin(), _step(_RETURN, _ALLOW)]
    install_filter(b"".join(steps))


def _read_write_is_stdin() -> list[bytes]:
    """An "errno 0" is a success. So opening with just O_RDWR gives descriptor 0, in which no hole is made.

    QEMU opens the memory that clones share for writing. When a guest frees pages, it would punch them out of
    that file, and drops its own copies only if that seems to work.
    """
    return [
        *_by_argument(_OPENAT, 2, _answer(_IF_EQUAL, os.O_RDWR, 0)),
        *_by_argument(_FALLOCATE, 0, _answer(_IF_EQUAL, 0, 0)),
    ]


def _by_argument(call: int, index: int, rule: list[bytes]) -> list[bytes]:
    body = [_step(_LOAD, _ARGUMENTS + 8 * index), *rule, _step(_RETURN, _ALLOW)]
    return [_step(_IF_EQUAL, call, skip_if_not=len(body)), *body]


def _only(value: int) -> list[bytes]:
    return [_step(_IF_EQUAL, value, skip_if_so=1), _step(_RETURN, _ERRNO | errno.EPERM)]


def _answer(test: int, value: int, code: int) -> list[bytes]:
    return [_step(test, value, skip_if_not=1), _step(_RETURN, _ERRNO | code)]


def _step(operation: int, value: int, *, skip_if_so: int = 0, skip_if_not: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_so, skip_if_not, value)

"""The spawner: a small process that starts each jailed program. It runs as a script, on the standard library.

The worker has threads and credentials, so it must not fork, and a new interpreter for each VM would be slow.
The programs become children of the worker, so the spawner has no state, and may die at any time.
"""

import ctypes
import fcntl
import json
import os
import resource
import signal
import socket
import stat
import struct
from typing import Any, NoReturn

USERS = 1 << 22
MAX_REQUEST = 1 << 17
OWN_FOLDER = ".vm"  # where the program of a jailer finds its folder, from its root

_CLONE3 = 435
_PARENT, _INTO_CGROUP = 0x8000, 1 << 33
_NEW_MOUNTS, _NEW_UTS, _NEW_IPC, _NEW_PIDS, _NEW_NETWORK = 1 << 17, 1 << 26, 1 << 27, 1 << 29, 1 << 30
_READ_ONLY, _NO_SUID, _NO_DEVICES, _NO_EXEC, _REMOUNT = 1, 2, 4, 8, 32
_BIND, _RECURSIVE, _PRIVATE = 1 << 12, 1 << 14, 1 << 18
_DETACH = 2
_SET_SECCOMP, _DROP_CAPABILITY, _NO_NEW_PRIVILEGES = 22, 24, 38
_FILTER = 2
_CAPABILITIES_V3 = 0x20080522
_ROOT = "/proc"  # the new root is put together over this folder, which is always there and needed no longer
_JAILER_BASE = "/sys"  # likewise, since the jailer reads /proc
# CHOWN, DAC_OVERRIDE, FOWNER, SETGID, SETUID, SYS_ADMIN and MKNOD. It loses them as it changes its user.
JAILER_CAPABILITIES = (0, 1, 3, 6, 7, 21, 27)

_libc = ctypes.PyDLL(None, use_errno=True)  # keeps the interpreter's lock, which a clone must find held

Request = dict[str, Any]


def main() -> None:
    worker = socket.socket(fileno=0)
    while True:
        message, fds, _, _ = socket.recv_fds(worker, MAX_REQUEST, 32)
        if not message:
            return
        try:
            answer = _spawn(json.loads(message), fds)
        except OSError as error:
            answer = {"errno": error.errno or 0}
        for fd in fds:
            os.close(fd)
        worker.send(json.dumps(answer).encode())


def _spawn(request: Request, fds: list[int]) -> dict[str, int]:
    given = dict(zip(request["fds"], fds, strict=True))
    flags = _PARENT | _NEW_MOUNTS | _NEW_UTS | _NEW_IPC | _NEW_PIDS
    flags |= (0 if "network" in given else _NEW_NETWORK) | (_INTO_CGROUP if "cgroup" in given else 0)
    arguments = struct.pack("11Q", flags, *[0] * 9, given.pop("cgroup", 0))
    pid = _call("syscall", _CLONE3, arguments, len(arguments))
    if pid == 0:
        _enter_and_exec(request, given)
    try:
        return {"pid": pid, "user": _user(request, str(pid))}
    except OSError:  # it has failed already, and says why on its standard error
        return {"pid": pid, "user": -1}


def _user(request: Request, process: str) -> int:
    """No two live namespaces of a kernel have one number, and it hands those out from the lowest up.

    So users differ without any lock or record, also across workers, containers and crashes.
    """
    return int(request["first_user"]) + os.stat(f"/proc/{process}/ns/pid").st_ino % USERS


def _enter_and_exec(request: Request, given: dict[Any, int]) -> NoReturn:
    errors = given[2]
    try:
        user = _user(request, "self")
        os.setpgid(0, 0)
        for tasks in request["join"]:
            with open(tasks, "w") as file:
                file.write("0")
        if "network" in given:
            _call("setns", given.pop("network"), _NEW_NETWORK)
        socket.sethostname("jail")
        for name in request["writable"]:
            os.chown(f"{request['folder']}/{name}", -1, user)
        os.umask(0o022)
        _mount("", "/", _RECURSIVE | _PRIVATE)
        argv = _prepare_jailer_root(request, user) if request["jailer"] else _change_root(request, user)
        os.chdir(request["folder"])
        given[0] = os.open(request["stdin"], os.O_RDONLY)
        given.setdefault(1, os.open(os.devnull, os.O_WRONLY))
        _keep_only(given)
        errors = 2
        _drop_privileges(request, user)
        os.execve(argv[0], argv, request["env"])
    except BaseException as error:
        os.write(errors, f"cannot enter the jail: {error}\n".encode(errors="replace"))
    finally:
        os._exit(126)


def _change_root(request: Request, user: int) -> list[str]:
    """Everything keeps its path, so links lead where they do outside. Return the command to run."""
    _call("mount", b"jail", _ROOT.encode(), b"tmpfs", _NO_SUID | _NO_EXEC, b"mode=755,size=1m")
    for path in request["system"]:
        _bind_mount(path, _READ_ONLY)
    for path in request["shared"]:
        _bind_mount(path, _READ_ONLY | _NO_EXEC)
    if request["folder"] != "/":
        _bind_mount(request["folder"], _NO_EXEC)
    os.makedirs(f"{_ROOT}/dev", exist_ok=True)
    for path in request["devices"]:
        os.mknod(_ROOT + path, stat.S_IFCHR | 0o600, os.stat(path).st_rdev)
        os.chown(_ROOT + path, user, user)
    os.chdir(_ROOT)
    _call("pivot_root", b".", b".")
    _call("umount2", b".", _DETACH)
    _mount("", "/", _REMOUNT | _BIND | _READ_ONLY | _NO_SUID | _NO_EXEC)
    return list(request["argv"])


def _prepare_jailer_root(request: Request, user: int) -> list[str]:
    """Lay out the root that Firecracker's jailer will change to, and return the command that runs it.

    The jailer gives that root to the VMM, so it is a small tmpfs, and none of the host's folders.
    """
    jailer, (program, *arguments) = request["jailer"], request["argv"]
    room = f"mode=755,nr_inodes=1024,size={os.stat(program).st_size + (1 << 20)}"
    _call("mount", b"jail", _JAILER_BASE.encode(), b"tmpfs", _NO_SUID, room.encode())
    root = f"{_JAILER_BASE}/{os.path.basename(program)}/{jailer['id']}/root"
    os.makedirs(root)
    for path in request["shared"]:
        _bind_mount(path, _READ_ONLY | _NO_EXEC, root + path)
    if request["folder"] != "/":
        _bind_mount(request["folder"], _NO_EXEC, f"{root}/{OWN_FOLDER}")
    return [
        *(jailer["program"], "--id", jailer["id"], "--exec-file", program, "--chroot-base-dir", _JAILER_BASE),
        *("--uid", str(user), "--gid", str(user), "--resource-limit", f"fsize={request['file_size']}"),
        *("--", *arguments),
    ]


def _bind_mount(path: str, flags: int, target: str = "") -> None:
    target = target or _ROOT + path
    if os.path.isdir(path):
        os.makedirs(target, exist_ok=True)
    elif not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.mknod(target)
    _mount(path, target, _BIND)
    _mount("", target, _REMOUNT | _BIND | _NO_SUID | _NO_DEVICES | flags)


def _keep_only(wanted: dict[int, int]) -> None:
    """Give each descriptor its number, and close all others."""
    above = max(wanted) + 1
    moved = {number: fcntl.fcntl(fd, fcntl.F_DUPFD, above) for number, fd in wanted.items()}
    for number, fd in moved.items():
        os.dup2(fd, number)
    kept = sorted(wanted)
    for low, high in zip(kept, [*kept[1:], 2**31 - 1], strict=True):
        if low + 1 < high:
            os.closerange(low + 1, high)


def _drop_privileges(request: Request, user: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump would hold the guest's memory
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for capability in set(range(64)).difference(JAILER_CAPABILITIES if request["jailer"] else ()):
        _libc.prctl(_DROP_CAPABILITY, ctypes.c_ulong(capability))  # fails beyond the kernel's last
    os.setgroups([])
    if not request["jailer"]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (request["file_size"],) * 2)
        os.setresgid(user, user, user)
        os.setresuid(user, user, user)
        _call("capset", struct.pack("Ii", _CAPABILITIES_V3, 0), bytes(24))
    install_filter(bytes.fromhex(request["seccomp"]))


def install_filter(program: bytes) -> None:
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    rules = ctypes.create_string_buffer(program)
    _call("prctl", _SET_SECCOMP, _FILTER, struct.pack("HP", len(rules) // 8, ctypes.addressof(rules)))


def _mount(source: str, target: str, flags: int) -> None:
    try:
        _call("mount", os.fsencode(source), os.fsencode(target), None, flags, None)
    except OSError as error:
        raise OSError(error.errno, error.strerror, f"mount {source or target}") from None


def _call(name: str, *arguments: int | bytes | None) -> int:
    widened = [ctypes.c_ulong(value) if isinstance(value, int) else value for value in arguments]
    if (result := int(getattr(_libc, name)(*widened))) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code), name)
    return result


if __name__ == "__main__":
    main()

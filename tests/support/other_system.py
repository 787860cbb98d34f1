"""Run Python code in a process that lacks what Windows, or macOS before Python 3.13, lacks.

python other_system.py win32|darwin CODE [ARGUMENT...]
"""

import functools
import importlib
import os
import select
import shutil
import signal
import socket
import sys
import sysconfig
import tempfile

# These choose their own way by `sys.platform` as they load, and the other way needs the real system.
_LIBRARIES = "asyncio anyio httpx mimetypes psutil pydantic rich.progress typer uuid uvicorn webbrowser"
_NOT_ON_MACOS = {
    os: "waitid P_PID P_PIDFD WEXITED WNOWAIT pidfd_open O_PATH O_TMPFILE O_DIRECT sched_getaffinity "
    "copy_file_range posix_fadvise posix_fallocate memfd_create getxattr setxattr listxattr pipe2 fdatasync",
}
_NOT_ON_WINDOWS = {
    os: "getuid geteuid getgid getegid fork killpg setsid chown fchown fchmod mkfifo pread pwrite statvfs "
    "uname major minor makedev O_NOFOLLOW O_DIRECTORY O_NONBLOCK O_CLOEXEC O_NOCTTY SEEK_DATA SEEK_HOLE",
    signal: "SIGHUP SIGPIPE SIGQUIT SIGKILL SIGWINCH SIGALRM SIGCHLD SIGUSR1 pause alarm",
    socket: "AF_UNIX",
}
_UNIX_MODULES = "fcntl termios tty pty pwd grp resource syslog"
_TAKE_FOLDERS = "open mkdir stat lstat unlink rmdir rename replace symlink readlink chmod link utime"


def _remove(names):
    for module, attributes in names.items():
        for name in attributes.split():
            vars(module).pop(name, None)


def _without_folders(function):
    @functools.wraps(function)
    def call(*arguments, **options):
        if any(name.endswith("dir_fd") and value is not None for name, value in options.items()):
            raise NotImplementedError("dir_fd unavailable on this platform")
        return function(*arguments, **options)

    return call


def _only_sockets(readable, *rest, real=select.select):
    if any(isinstance(each, int) and each <= 2 for each in readable):
        raise OSError("an operation was attempted on something that is not a socket")
    return real(readable, *rest)


def become(system):
    for name in _LIBRARIES.split():
        importlib.import_module(name)
    sysconfig.get_config_vars()
    sys.platform = system
    _remove(_NOT_ON_MACOS)
    tempfile._O_TMPFILE_WORKS = False
    if system == "win32":
        socket.socketpair = functools.partial(socket.socketpair, socket.AF_UNIX)  # Windows has its own
        _remove(_NOT_ON_WINDOWS)
        sys.modules.update(dict.fromkeys(_UNIX_MODULES.split()))
        for name in _TAKE_FOLDERS.split():
            setattr(os, name, _without_folders(getattr(os, name)))
        os.supports_dir_fd, os.supports_fd, shutil._use_fd_functions = set(), set(), False
        select.select = _only_sockets


def python_on(system, code):
    return [sys.executable, "-P", __file__, system, code]


def sandfleet_on(system):
    return python_on(system, "import sandfleet_cli.__main__")


if __name__ == "__main__":
    system, code = sys.argv.pop(1), sys.argv.pop(1)
    become(system)
    exec(code, {"__name__": "__main__"})

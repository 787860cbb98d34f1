"""Starts a program as a user. posix_spawn, since copying the agent for a fork is slow."""

import contextlib
import errno
import os
import signal

from ..system.users import GuestUser

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


class AuditLogin:
    """The kernel's record of who has logged in, which commands inherit. getlogin(3) fails without it."""

    def __init__(self) -> None:
        self._fd = os.open("/proc/self/loginuid", os.O_WRONLY)  # the image's /proc does not show the agent
        self._uid: int | None = None

    def set(self, uid: int) -> None:
        if uid != self._uid:
            with contextlib.suppress(PermissionError):  # auditctl can make it immutable
                os.pwrite(self._fd, b"%d" % uid, 0)
            self._uid = uid


def default_environment(account: GuestUser, *, login: bool) -> dict[str, str]:
    """Docker's variables, and for a `login` those that a login adds."""
    env = {"HOME": account.home, "HOSTNAME": os.uname().nodename}
    if login:
        env["USER"] = env["LOGNAME"] = account.name or str(account.uid)
    return env


def launch(argv: list[str], env: dict[str, str], account: GuestUser, stdio: list[int] | str) -> int:
    """Return the new process's id. Nothing else runs meanwhile, so the agent can lend the child its user.

    `stdio` is three descriptors, or the path of a terminal.
    """
    actions: list[tuple[int | str, ...]]
    if isinstance(stdio, str):  # opened by the leader of a new session, it becomes the controlling terminal
        actions = [(os.POSIX_SPAWN_OPEN, 0, stdio, os.O_RDWR, 0)]
        actions += [(os.POSIX_SPAWN_DUP2, 0, target) for target in (1, 2)]
    else:
        actions = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(stdio)]
    try:
        os.setgroups(account.groups)
        if account.uid or account.gid:
            os.setresgid(account.gid, account.gid, 0)
            os.setresuid(account.uid, account.uid, 0)
        program = _find(argv[0], env.get("PATH", _DEFAULT_PATH))
        return os.posix_spawn(
            program, argv, env, file_actions=actions, setsid=True, setsigdef=_IGNORED_BY_PYTHON
        )
    finally:
        if account.uid or account.gid:
            os.setresuid(0, 0, 0)
            os.setresgid(0, 0, 0)


def launch_error(program: str, error: OSError) -> tuple[int, bytes]:
    """Return the exit code and the line with which a shell reports a program that it cannot start."""
    missing = error.errno in (errno.ENOENT, errno.ENOTDIR)
    cause = "command not found" if missing and "/" not in program else error.strerror
    return 127 if missing else 126, os.fsencode(f"{program[:1000]}: {cause}\n")


def _find(name: str, path: str) -> str:
    if "/" in name:
        return name
    candidates = [f"{folder or '.'}/{name}" for folder in path.split(":")]
    for mode in (os.X_OK, os.F_OK):  # failing that, one that cannot be run, for the right error
        for candidate in candidates:
            if os.access(candidate, mode) and not os.path.isdir(candidate):
                return candidate
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))

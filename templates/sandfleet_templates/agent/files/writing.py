"""Writes files into the image. The agent writes as root, and gives what it makes to the user."""

import contextlib
import errno
import os
import stat

from ..server import AgentCall, CallRefused, Request
from ..system import workspace
from ..system.users import GuestUser, find_user
from .checkouts import current_placement

TEMPORARY = ".sandfleet-"  # starts the name of a file that is renamed once it is complete
NEW, REPLACEMENT = "-new", "-replacement"  # end such a name, to tell a watch what the rename does


def make_folders(path: str, owner: GuestUser) -> list[str]:
    """Make a folder and its parents as needed, and return those that were missing."""
    missing = []
    while path and not os.path.lexists(path):
        missing.append(path)
        path = os.path.dirname(path.rstrip("/"))
    if path and not os.path.isdir(path):
        raise CallRefused(f"{path} is not a folder")
    for folder in reversed(missing):
        if not os.path.isdir(folder):  # as `a/..` is, once `a` has been made
            os.mkdir(folder)
            os.chown(folder, owner.uid, owner.gid)
    return missing


def enter_context(request: Request) -> GuestUser:
    """Change to the request's working folder, and return its user."""
    account = find_user(request["user"], request.get("groups", ()))
    if "service" not in request:
        workspace.grant_access(account, request["cwd"])
    try:
        os.chdir(request["cwd"])
    except (FileNotFoundError, NotADirectoryError):
        make_folders(request["cwd"], account)
        os.chdir(request["cwd"])
    return account


def write_all(fd: int, data: bytes | bytearray) -> None:
    while data:
        data = data[os.write(fd, data) :]


def kept_mode(found: int, usual: int) -> int:
    """The mode of a file that is replaced. An executable must run, so whoever may read it may then do so."""
    return found | (found & 0o444) >> 2 if usual & ~found & stat.S_IXUSR else found


class WriteFile(AgentCall):
    """Writes a temporary file beside the target, and renames it when it is complete."""

    _fd: int | None = None
    _temporary: str | None = None

    def start(self, request: Request) -> None:
        path = request["path"]
        self.subject = f"write {path}"
        owner = enter_context(request)
        self._target = _replaceable(os.path.join(os.getcwd(), path))  # other calls change the working folder
        folder = os.path.dirname(self._target)
        make_folders(folder, owner)
        ending = REPLACEMENT if os.path.lexists(self._target) else NEW
        temporary = f"{folder}/{TEMPORARY}{os.urandom(6).hex()}{ending}"
        self._fd = os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self._temporary = temporary
        self._owner, self._request = owner, request
        if placement := current_placement(self.server):
            placement.protect(self._target)

    def on_data(self, data: bytes) -> None:
        assert self._fd is not None
        write_all(self._fd, data)
        self.consumed(len(data))

    def on_end(self) -> None:
        assert self._fd is not None
        assert self._temporary
        uid, gid, mode = self._owner.uid, self._owner.gid, self._request["mode"]
        with contextlib.suppress(FileNotFoundError):
            found = os.stat(self._target)
            if self._request["keep_owner"]:
                uid, gid = found.st_uid, found.st_gid
            if self._request["keep_mode"]:
                mode = kept_mode(stat.S_IMODE(found.st_mode), mode)
        os.fchown(self._fd, uid, gid)
        os.fchmod(self._fd, mode)
        for name, value in self._request.get("xattrs", {}).items():
            os.setxattr(self._fd, name, value.encode())
        try:
            os.rename(self._temporary, self._target)
            self._temporary = None
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            _overwrite(self._target, self._fd)  # a mount, such as /etc/hosts
        self.abandon()
        self.finish()

    def abandon(self) -> None:
        fd, temporary, self._fd, self._temporary = self._fd, self._temporary, None, None
        with contextlib.suppress(OSError):
            if fd is not None:
                os.close(fd)
            if temporary:
                os.unlink(temporary)


def _replaceable(path: str) -> str:
    """Follow links to the regular file, or to the free place, that a write is meant for."""
    if path.endswith("/"):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    try:
        mode = os.lstat(path).st_mode
        if stat.S_ISLNK(mode):
            path = os.path.realpath(path)
            mode = os.stat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return path
    if not stat.S_ISREG(mode):
        raise CallRefused(os.strerror(errno.EISDIR) if stat.S_ISDIR(mode) else "it is not a regular file")
    return path


def _overwrite(path: str, source: int) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK)
    try:
        os.lseek(source, 0, os.SEEK_SET)
        while data := os.read(source, 1 << 16):
            write_all(fd, data)
    finally:
        os.close(fd)

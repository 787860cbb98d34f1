"""Writes files into the image. The agent writes as root, and gives what it makes to the user."""

import errno
import os
import stat

from .server import Call, Refusal, Request
from .users import Account, find_account


def make_folders(path: str, owner: Account) -> list[str]:
    """Make a folder and its parents as needed, and return those that were missing."""
    missing = []
    while path and not os.path.lexists(path):
        missing.append(path)
        path = os.path.dirname(path.rstrip("/"))
    if path and not os.path.isdir(path):
        raise Refusal(f"{path} is not a folder")
    for folder in reversed(missing):
        if not os.path.isdir(folder):  # as `a/..` is, once `a` has been made
            os.mkdir(folder)
            os.chown(folder, owner.uid, owner.gid)
    return missing


def enter_context(request: Request) -> Account:
    """Change to the request's working folder, and return its user."""
    account = find_account(request["user"])
    try:
        os.chdir(request["cwd"])
    except (FileNotFoundError, NotADirectoryError):
        make_folders(request["cwd"], account)
        os.chdir(request["cwd"])
    return account


def write_all(fd: int, data: bytes | bytearray) -> None:
    while data:
        data = data[os.write(fd, data) :]


class WriteFile(Call):
    _fd: int | None = None

    def start(self, request: Request) -> None:
        path = request["path"]
        self.subject = f"write {path}"
        owner = enter_context(request)
        if path.endswith("/"):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        make_folders(os.path.dirname(path), owner)
        # Without O_NONBLOCK, a FIFO in that place would stop the agent for good.
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK | os.O_NOCTTY, 0o600)
        if not stat.S_ISREG(os.fstat(self._fd).st_mode):
            raise Refusal("it is not a regular file")
        os.fchown(self._fd, owner.uid, owner.gid)
        os.fchmod(self._fd, request["mode"])

    def on_data(self, data: bytes) -> None:
        assert self._fd is not None
        write_all(self._fd, data)
        self.consumed(len(data))

    def on_end(self) -> None:
        self.abandon()
        self.finish()

    def abandon(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)

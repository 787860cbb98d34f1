"""Makes folders, and moves and removes what is at a path. With `repeat`, that has been done already."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from ..files.writing import TEMPORARY, make_folders, write_all
from ..server import Request
from .listing import describe
from .walking import FOLDER, Record, absolute, walk

_CANNOT_HAVE = (errno.ENOTSUP, errno.EPERM, errno.EACCES)


def make_folder(request: Request) -> Iterator[Record]:
    path = absolute(request)
    if not request["repeat"]:
        _make_folders(request, path, exist_ok=request["exist_ok"])
    yield describe(path, os.stat(path))


def remove(request: Request) -> Iterator[Record]:
    if not request["repeat"]:
        path = _named(request, "path")
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
        elif request["recursive"]:
            _remove_tree(path)
        else:
            os.rmdir(path)
    yield from ()


def move(request: Request) -> Iterator[Record]:
    target = _named(request, "target")
    if not request["repeat"]:
        os.lstat(source := _named(request, "path"))
        if _real(target).startswith(_real(source) + "/"):
            raise ValueError("the target is inside it")
        _make_folders(request, os.path.dirname(target), exist_ok=True)
        try:
            os.rename(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _move_by_copying(source, target)
    yield describe(target, os.lstat(target))


def _make_folders(request: Request, path: str, *, exist_ok: bool) -> None:
    if request.get("as_root") and not os.path.lexists(path):
        make_folders(path, request["account"])
    else:
        os.makedirs(path, exist_ok=exist_ok)


def _named(request: Request, field: str) -> str:
    """As `rm` does, it refuses the paths that a missing name leaves behind."""
    if os.path.basename(request[field].rstrip("/")) in ("", ".", ".."):
        raise ValueError(f"the {field} must end in a name, and not in `/`, `.` or `..`")
    return absolute(request, field)


def _real(path: str) -> str:
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def _remove_tree(path: str) -> None:
    """By descriptors, so that no link which appears meanwhile is followed, and no depth is too great."""
    parent, name = os.path.split(path)
    stack = [(os.open(parent, os.O_PATH), [name])]
    device = os.fstat(stack[0][0]).st_dev
    try:
        while stack[0][1]:
            fd, names = stack[-1]
            with suppress(FileNotFoundError):
                if not names:
                    os.close(stack.pop()[0])
                    fd, names = stack[-1]
                    os.rmdir(names[-1], dir_fd=fd)
                elif (inner := _unlink_or_open(names[-1], fd, device)) is not None:
                    stack.append((inner, os.listdir(inner)))
                    continue
            names.pop()
    except OSError as error:
        error.filename = os.path.join(parent, *(names[-1] for _, names in stack if names))
        raise


def _unlink_or_open(name: str, folder: int, device: int) -> int | None:
    try:
        os.unlink(name, dir_fd=folder)
    except IsADirectoryError:
        inner = os.open(name, FOLDER | os.O_NOFOLLOW, dir_fd=folder)
        if os.fstat(inner).st_dev != device:  # it could not be removed, so it must not be emptied either
            raise OSError(errno.EBUSY, "a volume or another file system is mounted there") from None
        return inner
    return None


def _move_by_copying(source: str, target: str) -> None:
    """The target appears whole or not at all, and the source goes only after that."""
    if not os.access(os.path.dirname(source), os.W_OK | os.X_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), source)
    temporary = os.path.join(os.path.dirname(target), TEMPORARY + os.urandom(6).hex())
    try:
        _copy_tree(source, temporary)
        os.rename(temporary, target)
    except OSError:
        with suppress(OSError):
            _remove_tree(temporary)
        raise
    _remove_tree(source)


def _copy_tree(source: str, copy: str) -> None:
    _copy(source, copy, top := os.lstat(source))
    if not stat.S_ISDIR(top.st_mode):
        return
    folders, device = [(source, copy, top)], os.stat(os.path.dirname(source)).st_dev
    for visit in walk(source):
        if visit.problem or not visit.status:
            raise OSError(errno.EACCES, visit.problem, visit.path)
        _copy(visit.path, path := copy + visit.path[len(source) :], visit.status)
        if stat.S_ISDIR(visit.status.st_mode):
            folders.append((visit.path, path, visit.status))
    if any(status.st_dev != device for *_, status in folders):
        raise OSError(errno.EBUSY, "a volume or another file system is mounted in it", source)
    for folder in reversed(folders):
        _set_attributes(*folder)


def _copy(source: str, copy: str, status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        os.mkdir(copy, 0o700)
        return
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(source), copy)
    elif stat.S_ISREG(status.st_mode):
        old = os.open(source, os.O_RDONLY | os.O_NOFOLLOW)
        new = os.open(copy, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        while data := os.read(old, 1 << 18):
            write_all(new, data)
        os.close(old)
        os.close(new)
    else:
        os.mknod(copy, status.st_mode, status.st_rdev)
    _set_attributes(source, copy, status)


def _set_attributes(source: str, path: str, status: os.stat_result) -> None:
    mode = stat.S_IMODE(status.st_mode)
    try:
        os.lchown(path, status.st_uid, status.st_gid)
    except PermissionError:
        mode &= ~(stat.S_ISUID | stat.S_ISGID)
    if not stat.S_ISLNK(status.st_mode):
        _copy_xattrs(source, path)  # a change of owner clears some, and a mode may forbid setting them
        os.chmod(path, mode)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)


def _copy_xattrs(source: str, copy: str) -> None:
    """As with `mv`, those that the user or the file system cannot have are left behind."""
    try:
        names = os.listxattr(source)
    except OSError as error:
        if error.errno not in _CANNOT_HAVE:
            raise
        return
    for name in names:
        try:
            os.setxattr(copy, name, os.getxattr(source, name))
        except OSError as error:
            if error.errno not in _CANNOT_HAVE:
                raise

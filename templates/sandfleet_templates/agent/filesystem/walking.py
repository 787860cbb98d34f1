"""Goes through a tree in the order of its names, from any place in it, without following a link."""

import errno
import math
import os
import stat
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from .. import messages
from ..server import Request

Record = dict[str, object]

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NONBLOCK
_NAMES_AT_ONCE = 20_000  # a larger folder is read several times, so that memory stays bounded


class WalkEntry(NamedTuple):
    folder: int  # open until the walk goes on
    name: str
    path: str
    status: os.stat_result | None
    problem: str | None  # why its status or a folder's content cannot be read


def absolute(request: Request, field: str = "path") -> str:
    """Without `.`, `..` or a final slash. Only the links before a `..` are resolved."""
    path = "/"
    for part in os.path.join(request["cwd"], request[field]).split("/"):
        if part == "..":
            path = os.path.dirname(os.path.realpath(path, strict=True))
        elif part not in ("", "."):
            path = os.path.join(path, part)
    return path


class _Folder:
    def __init__(self, fd: int, path: str, start: list[str]) -> None:
        """It owns `fd`. `start` leads from here to the first entry that is wanted."""
        self.fd, self.path, self.start = fd, path, start
        try:
            os.stat(".", dir_fd=fd)  # one that can be read but not entered shows nothing but names
            self._read(start[0] if start else "")
        except OSError as error:
            os.close(fd)
            raise OSError(error.errno, error.strerror, path) from None

    def _read(self, first: str) -> None:
        names: list[str] = []
        with os.scandir(self.fd) as found:
            while some := [each.name for each in islice(found, _NAMES_AT_ONCE)]:
                last = names[-1] if len(names) == _NAMES_AT_ONCE else None
                names += [name for name in some if name >= first and (last is None or name < last)]
                names.sort()
                del names[_NAMES_AT_ONCE:]
        self._rest = names[-1] + "\0" if len(names) == _NAMES_AT_ONCE else None
        self._names = names[::-1]

    def next_name(self) -> str | None:
        if not self._names and self._rest:
            self._read(self._rest)
        return self._names.pop() if self._names else None


def walk(top: str, depth: float = math.inf, start: str = "") -> Iterator[WalkEntry]:
    """What is beneath `top`, each folder before its content. It begins at the path `start`, or just after."""
    prefix = top.rstrip("/") + "/"
    if start and not start.startswith(prefix):
        raise ValueError("the cursor is that of another folder")
    stack = [_Folder(os.open(top, FOLDER), prefix, start[len(prefix) :].split("/") if start else [])]
    while stack:
        folder = stack[-1]
        if (name := folder.next_name()) is None:
            os.close(stack.pop().fd)
            continue
        path, status, problem = folder.path + name, None, None
        further = folder.start[1:] if folder.start and folder.start[0] == name else []
        try:
            status = os.lstat(name, dir_fd=folder.fd)
            if stat.S_ISDIR(status.st_mode) and len(stack) < depth:
                if len(path) + 256 >= messages.MAX_PATH:
                    raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
                fd = os.open(name, FOLDER | os.O_NOFOLLOW, dir_fd=folder.fd)
                stack.append(_Folder(fd, path + "/", further))
        except (FileNotFoundError, ProcessLookupError):
            continue
        except OSError as error:
            problem = error.strerror
        if not further:
            yield WalkEntry(folder.fd, name, path, status, problem)

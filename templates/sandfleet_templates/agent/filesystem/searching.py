"""Finds the lines of text files that match a pattern.

A `mark` is a path, an offset and a line's number. A search that starts from it gives what follows it here.
"""

import os
import re
import signal
import stat
import time
import warnings
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import compress, count

from ..server import Request
from .walking import Record, WalkEntry, absolute, walk

_BLOCK = 64 * 1024
_LONGEST_LINE = 1 << 20  # a longer one is searched in pieces
_BEFORE, _SHOWN = 200, 1000  # characters of a long line: before the match, and in all
_SLOW = 5.0  # seconds of CPU for one block
_MARK_EVERY = 1.0
_READ = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY


def search(request: Request) -> Iterator[Record | None]:
    top, (first, offset, line) = absolute(request), request["mark"]
    scan = _Scan(request)
    if stat.S_ISREG((status := os.stat(top)).st_mode):  # those in /proc claim to be empty
        yield from scan.file(os.open(top, _READ), top, status.st_size or 1 << 62, offset, line)
        return
    glob = request["glob"] or "*"
    parts = os.path.normpath(glob).split("/") if "/" in glob else ["**", glob]
    for visit in walk(top, start=first):
        place = (offset, line) if visit.path == first else (0, 1)
        yield from scan.progress(visit.path, *place)
        problem = visit.problem
        if visit.status and _has_text(visit) and _fits(visit.path[len(top) :].lstrip("/").split("/"), parts):
            try:
                fd = os.open(visit.name, _READ | os.O_NOFOLLOW, dir_fd=visit.folder)
                yield from scan.file(fd, visit.path, visit.status.st_size, *place)
            except (FileNotFoundError, ProcessLookupError):
                pass
            except OSError as error:
                problem = error.strerror
        if problem:
            yield {"unreadable": visit.path}


def _has_text(visit: WalkEntry) -> bool:
    """This leaves out nearly all of /proc, where reading can block or have an effect."""
    return bool(visit.status and stat.S_ISREG(visit.status.st_mode) and visit.status.st_size)


def _fits(names: list[str], parts: list[str]) -> bool:
    reached = {0}  # how many of the names the parts so far can stand for
    for part in parts:
        if part == "**":
            reached = set(range(min(reached, default=len(names) + 1), len(names) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(names) and fnmatchcase(names[at], part)}
    return len(names) in reached


def _too_slow(*_: object) -> None:
    raise ValueError(f"the pattern is too slow: it ran for {_SLOW:g} s on a few lines; simplify it")


class _Scan:
    def __init__(self, request: Request) -> None:
        warnings.simplefilter("ignore")
        signal.signal(signal.SIGVTALRM, _too_slow)
        pattern = re.escape(request["pattern"]) if request["literal"] else request["pattern"]
        try:
            self._find = re.compile(pattern, re.IGNORECASE if request["ignore_case"] else 0).search
        except re.error as error:
            raise ValueError(f"the pattern is no regular expression ({error}); try `literal`") from None
        self._margin: int = request["margin"]
        self._marked = time.monotonic()

    def progress(self, *mark: object) -> Iterator[Record | None]:
        if time.monotonic() - self._marked >= _MARK_EVERY:
            self._marked = time.monotonic()
            yield {"mark": mark}
            yield None

    def file(self, fd: int, path: str, size: int, offset: int, number: int) -> Iterator[Record | None]:
        """A file that keeps growing ends at about `size`."""
        with open(fd, "rb") as file:
            starts_line = True
            if offset:
                file.seek(offset - 1)
                starts_line = file.read(1) == b"\n"
            while offset < size and (block := file.read(_BLOCK)):
                if not offset and b"\0" in block:
                    return
                rest = b"" if block.endswith(b"\n") else file.readline(_LONGEST_LINE) or b""
                ends_line = len(rest) < _LONGEST_LINE or rest.endswith(b"\n")
                block += rest
                lines = block.decode(errors="replace").replace("\r\n", "\n").removesuffix("\n").split("\n")
                signal.setitimer(signal.ITIMER_VIRTUAL, _SLOW)
                found = list(compress(count(), map(self._find, lines)))
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
                if found:
                    yield {"mark": (path, offset, number)}
                for at in found:
                    shown = self._shown(lines[at], starts_line or at > 0, ends_line or at < len(lines) - 1)
                    yield {"match": {"path": path, "line": number + at, **shown}}
                offset, number, starts_line = offset + len(block), number + block.count(b"\n"), ends_line
                yield from self.progress(path, offset, number)

    def _shown(self, line: str, has_start: bool, has_end: bool) -> Record:
        """Where it is cut it has a margin, in which the host finds a secret that the cut would split."""
        start, most = 0, _SHOWN + 2 * self._margin
        if len(line) > most and (match := self._find(line)):
            start = max(match.start() - _BEFORE - self._margin, 0)
        cut = start > 0 or not has_start, start + most < len(line) or not has_end
        return {"text": line[start : start + most], "cut": cut}

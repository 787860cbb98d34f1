"""Sends the files that match a job's artifact patterns. The host checks all of it again."""

import json
import os
import stat

from .. import messages
from ..server import Request
from ..streams import Producer, Steps
from .patterns import matches

_SPECIAL = {stat.S_IFIFO: "a FIFO", stat.S_IFSOCK: "a socket"}


class Collector:
    def __init__(self, cwd: str, max_bytes: int) -> None:
        self._cwd = os.path.normpath("/" + cwd.lstrip("/"))
        self._bytes_left = max_bytes
        self._skipped = 0

    def run(self, patterns: list[str]) -> Steps:
        seen = {self._cwd, "/"}  # these two have no name as artifacts
        for index, pattern in enumerate(patterns):
            matched = False
            for path in matches(pattern, self._cwd):
                matched = matched or path is not None
                if path is None or path in seen:
                    yield None
                else:
                    seen.add(path)
                    yield from self._send(path)
            if not matched:
                yield _entry(kind="unmatched", size=index)

    def _send(self, path: str) -> Steps:
        name = path.removeprefix(self._cwd + "/").lstrip("/")
        place = {"path": name, "outside": not path.startswith(self._cwd.rstrip("/") + "/")}
        try:
            status = os.lstat(path)
            target = os.readlink(path) if stat.S_ISLNK(status.st_mode) else ""
            if reason := self._reason_to_skip(name + target, status):
                yield self._skip(name, reason)
            elif stat.S_ISREG(status.st_mode):
                # Should a leftover process swap the file just now, neither follow a link nor wait.
                fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                self._bytes_left -= status.st_size
                yield from _file(fd, place, status)
            else:
                if not target:  # or a folder that cannot be listed would pass for an empty one
                    os.scandir(path).close()
                yield _entry(kind="link" if target else "folder", mode=status.st_mode, target=target, **place)
        except OSError as error:
            yield self._skip(name, f"it cannot be read: {error.strerror}")
        except EOFError:
            yield self._skip(name, "it shrank while it was read")

    def _reason_to_skip(self, text: str, status: os.stat_result) -> str | None:
        kind = stat.S_IFMT(status.st_mode)
        if _printable(text) != text:
            return "its name or target is not UTF-8"
        if kind not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            return f"it is {_SPECIAL.get(kind, 'a device')}"
        if kind == stat.S_IFREG and status.st_size > self._bytes_left:
            return f"its {status.st_size} bytes are past the size limit for artifacts"
        return None

    def _skip(self, name: str, reason: str) -> tuple[int, bytes] | None:
        self._skipped += 1
        if self._skipped > messages.MAX_SKIPPED:
            return None
        if self._skipped == messages.MAX_SKIPPED:
            reason += "; whatever else is skipped goes unlisted"
        name = _printable(name)
        if len(name) > 1000:
            name = name[:1000] + "..."
        return _entry(kind="skipped", path=name, reason=reason)


def _file(fd: int, place: dict[str, object], status: os.stat_result) -> Steps:
    """Its size has been sent, so a file that fails is padded. A later `skipped` entry withdraws it."""
    failure: Exception | None = None
    try:
        left = status.st_size
        yield _entry(kind="file", mode=status.st_mode, size=left, **place)
        while left:
            size = min(left, messages.MAX_CHUNK)
            try:
                data = os.read(fd, size)
            except OSError as error:
                data, failure = b"", error
            if not data:
                data, failure = bytes(size), failure or EOFError()
            left -= len(data)
            yield messages.DATA, data
    finally:
        os.close(fd)
    if failure:
        raise failure


def _entry(**fields: object) -> tuple[int, bytes]:
    return messages.ENTRY, json.dumps(fields).encode()


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


class Collect(Producer):
    def start(self, request: Request) -> None:
        self.subject = "collect the artifacts"
        self.produce(Collector(request["cwd"], request["max_bytes"]).run(request["patterns"]))

"""Reads files and folders of the image, as root."""

import errno
import json
import os
import stat
from collections.abc import Generator, Iterator
from contextlib import closing

from .. import messages
from ..server import AgentCall, CallRefused, Request
from ..streams import Producer, Steps
from .tar import BLOCK

_NAME = 100  # what fits in a tar header
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder"}
_READ = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY  # never wait, even if a FIFO has just taken a file's place


def _path(request: Request) -> str:
    return os.path.join("/", str(request["cwd"]), str(request["path"]))


class StatFile(AgentCall):
    def start(self, request: Request) -> None:
        self.subject = f"look at {request['path']}"
        try:
            status = os.stat(_path(request))
        except (FileNotFoundError, NotADirectoryError):
            pass
        else:
            kind = _KINDS.get(stat.S_IFMT(status.st_mode), "other")
            facts = {"kind": kind, "size": status.st_size, "mode": stat.S_IMODE(status.st_mode)}
            self.send(messages.DATA, json.dumps(facts).encode())
        self.finish()


class ReadFile(Producer):
    def start(self, request: Request) -> None:
        self.subject = f"read {request['path']}"
        self.produce(_file(_path(request), request.get("offset", 0), request.get("length")))


def _file(path: str, offset: int, length: int | None) -> Steps:
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise CallRefused("it is a folder" if os.path.isdir(path) else "it is not a regular file")
    fd = os.open(path, _READ)
    try:
        # A file that keeps growing ends where it does now. Those in /proc claim to be empty.
        left = max((os.fstat(fd).st_size or 1 << 62) - offset, 0)
        left = left if length is None else min(left, length)
        if offset and left:
            os.lseek(fd, offset, os.SEEK_SET)
        while left and (data := os.read(fd, min(left, messages.MAX_CHUNK))):
            left -= len(data)
            yield messages.DATA, data
    finally:
        os.close(fd)


class PackFolder(Producer):
    def start(self, request: Request) -> None:
        self.subject = f"pack {request['path']}"
        self.produce(chunked(archive(_path(request))))


def chunked(pieces: Generator[bytes, None, None]) -> Steps:
    pending = bytearray()
    with closing(pieces):
        for piece in pieces:
            pending += piece
            yield None
            while len(pending) >= messages.MAX_CHUNK:
                yield messages.DATA, bytes(pending[: messages.MAX_CHUNK])
                del pending[: messages.MAX_CHUNK]
    if pending:
        yield messages.DATA, bytes(pending)


def archive(root: str) -> Generator[bytes, None, None]:
    """A folder's content in GNU tar format, without special files and without what vanishes meanwhile.

    `tarfile` would write a whole member at a time, and take up memory in every guest.
    """
    names = sorted(os.listdir(root), reverse=True)
    while names:
        name = names.pop()
        path = os.path.join(root, name)
        try:
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode):
                names += sorted((f"{name}/{child}" for child in os.listdir(path)), reverse=True)
                yield _headers(b"5", f"{name}/", status)
            elif stat.S_ISLNK(status.st_mode):
                yield _headers(b"2", name, status, target=os.readlink(path))
            elif stat.S_ISREG(status.st_mode):
                yield from _member(os.open(path, _READ | os.O_NOFOLLOW), name)
            else:
                yield b""
        except FileNotFoundError:
            yield b""
        except OSError as error:
            raise CallRefused(f"{name[:1000]}: {error.strerror}") from None
    yield bytes(2 * BLOCK)


def _member(fd: int, name: str) -> Iterator[bytes]:
    try:
        status = os.fstat(fd)
        yield _headers(b"0", name, status, size=status.st_size)
        yield from content(fd, status.st_size)
    finally:
        os.close(fd)


def content(fd: int, announced: int) -> Iterator[bytes]:
    left = announced
    while left:
        size = min(left, messages.MAX_CHUNK)
        if not (data := os.read(fd, size)):
            raise OSError(errno.EIO, "it shrank while it was read")
        left -= len(data)
        yield data
    yield bytes(-announced % BLOCK)


def _headers(kind: bytes, name: str, status: os.stat_result, size: int = 0, target: str = "") -> bytes:
    path, link = os.fsencode(name), os.fsencode(target)
    blocks = b""
    for extension, text in ((b"L", path), (b"K", link)):
        if len(text) > _NAME:
            blocks += header(extension, b"././@LongLink", b"", 0, len(text) + 1, 0)
            blocks += text + bytes(BLOCK - len(text) % BLOCK)
    return blocks + header(kind, path, link, stat.S_IMODE(status.st_mode), size, int(status.st_mtime))


def header(kind: bytes, name: bytes, link: bytes, mode: int, size: int, mtime: int, device: int = 0) -> bytes:
    start = _text(name) + b"%07o\0%07o\0%07o\0" % (mode, 0, 0) + _number(size) + _number(max(mtime, 0))
    end = (
        kind + _text(link) + b"ustar  \0" + bytes(64) + b"%07o\0%07o\0" % (os.major(device), os.minor(device))
    )
    checksum = b"%06o\0 " % (sum(start) + 8 * ord(" ") + sum(end))
    return (start + checksum + end).ljust(BLOCK, b"\0")


def _text(text: bytes) -> bytes:
    return text[:_NAME].ljust(_NAME, b"\0")


def _number(value: int) -> bytes:
    return b"%011o\0" % value if value < 8**11 else b"\x80" + value.to_bytes(11, "big")

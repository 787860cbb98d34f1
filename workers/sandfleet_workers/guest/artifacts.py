"""Checks the artifacts that a guest sends, so that they can be stored and unpacked without further care."""

import posixpath
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from sandfleet_templates.agent import messages
from sandfleet_templates.agent.link import ProtocolError
from sandfleet_workers.guest.call import GuestCall
from sandfleet_workers.guest.errors import printable

CLASH = "its path clashes with that of another artifact"
_MAX_NAME = 255
# The agent's reasons for what has no content to deliver. The last of a list that is cut has a longer one.
_SPECIAL = {"it is a FIFO", "it is a socket", "it is a device"}
_Tree = dict[str, "_Tree | None"]  # None is a file or a link


class _Content:
    """The bytes of one file, as they come."""

    def __init__(self, call: GuestCall, size: int) -> None:
        self._call = call
        self._left = size

    async def read(self) -> bytes:
        if not self._left:
            return b""
        kind, data = await self._call.receive() or (None, b"")
        if kind != messages.DATA or not 0 < len(data) <= self._left:
            raise self._call.violated("an artifact's content does not match its size")
        self._left -= len(data)
        return data


@dataclass(frozen=True)
class GuestArtifact:
    """The path of a skipped entry is only a label: it may be a pattern, or be shortened."""

    path: str
    kind: Literal["file", "link", "folder", "skipped"]
    mode: int = 0
    size: int = 0
    target: str | None = None
    reason: str | None = None
    missing: bool = False  # it was skipped though the job asked for it
    outside: bool = False  # of the working folder, so its path starts at /
    _content: _Content | None = field(default=None, repr=False, compare=False)

    async def chunks(self) -> AsyncIterator[bytes]:
        """A file's content. What is not read before the next entry is dropped."""
        while self._content and (data := await self._content.read()):
            yield data


class ArtifactHeader(BaseModel, strict=True):
    """An entry as the guest describes it. For a pattern without a match, `size` is the pattern's index."""

    kind: Literal["file", "link", "folder", "skipped", "unmatched"]
    path: str = ""
    mode: int = Field(default=0, ge=0)
    size: int = Field(default=0, ge=0)
    target: str = ""
    reason: str = ""
    outside: bool = False


class ArtifactChecker:
    """Checks one header after another. No I/O here.

    A header that the real agent never sends raises ProtocolError. `full` says that no more may be taken.
    """

    def __init__(self, patterns: Sequence[str], max_entries: int, max_bytes: int, cwd: str = "/") -> None:
        self.full = False
        self._named = {_name(pattern, cwd) for pattern in patterns if not _is_glob(pattern)}
        self._unmatched = dict(enumerate(patterns))
        self._max_entries = max_entries
        self._entries = 0
        self._skips = 0
        self._room = max_bytes
        self._paths: set[str] = set()
        self._tree: _Tree = {}
        self._spare_nodes = 8 * max_entries + messages.MAX_PATH  # deep paths imply many folders

    def check(self, header: ArtifactHeader) -> GuestArtifact:
        if header.kind == "unmatched":
            if header.size not in self._unmatched:
                raise ProtocolError("it named an artifact pattern that it was not given")
            pattern = self._unmatched.pop(header.size)
            return _skipped(pattern, "nothing matches this pattern", missing=not _is_glob(pattern))
        _check_path(header.path)
        if header.kind != "skipped":
            return self._admit(header, header.kind)
        self._skips += 1
        if self._skips > messages.MAX_SKIPPED:
            raise ProtocolError("it listed too many skipped artifacts")
        missing = header.reason not in _SPECIAL or header.path in self._named
        return _skipped(header.path, header.reason or "the guest left it out", missing=missing)

    def _admit(self, header: ArtifactHeader, kind: Literal["file", "link", "folder"]) -> GuestArtifact:
        size = header.size if kind == "file" else 0
        if kind == "link" and not _is_text(header.target):
            raise ProtocolError("it sent a link without a valid target")
        self._entries += 1
        if self._entries > self._max_entries or self._spare_nodes < 0:
            self.full = True
            return _skipped(
                header.path, f"this and all after it are past the limit of {self._max_entries} artifacts"
            )
        if size > self._room:
            self.full = True
            return _skipped(header.path, "this and all after it are past the size limit for artifacts")
        self._room -= size
        if any(len(name.encode()) > _MAX_NAME for name in header.path.split("/")):
            raise ProtocolError("it sent an artifact with an overlong name")
        # A well-behaved guest can cause this too: /out and the working folder's `out` get the same path.
        if not self._reserve(header.path, folder=kind == "folder"):
            return _skipped(header.path, CLASH)
        target = header.target if kind == "link" else None
        return GuestArtifact(header.path, kind, header.mode & 0o777, size, target, outside=header.outside)

    def _reserve(self, path: str, *, folder: bool) -> bool:
        """Refuse a path that is taken, or that would put anything beneath a file or a link."""
        if path in self._paths:
            return False
        *parents, last = path.split("/")
        tree = self._tree
        for name in [*parents, last] if folder else parents:
            self._spare_nodes -= name not in tree
            branch = tree.setdefault(name, {})
            if branch is None:
                return False
            tree = branch
        if not folder and tree.setdefault(last, None) is not None:
            return False
        self._paths.add(path)
        return True


async def receive_entries(call: GuestCall, checker: ArtifactChecker) -> AsyncIterator[GuestArtifact]:
    while message := await call.receive():
        try:
            if message[0] != messages.ENTRY:
                raise ProtocolError("it sent content that belongs to no artifact")
            header = ArtifactHeader.model_validate_json(message[1])
            entry = checker.check(header)
        except ValidationError:
            raise call.violated("it sent a malformed artifact") from None
        except ProtocolError as error:
            raise call.violated(error) from None
        content = _Content(call, header.size if header.kind == "file" else 0)
        yield replace(entry, _content=content) if entry.kind == "file" else entry
        if checker.full:
            return
        while await content.read():
            pass


def _skipped(path: str, reason: str, *, missing: bool = True) -> GuestArtifact:
    return GuestArtifact(printable(path), "skipped", reason=printable(reason, 300), missing=missing)


def _is_glob(pattern: str) -> bool:
    return any(magic in pattern for magic in "*?[")


def _name(path: str, cwd: str) -> str:
    """What the file at `path` is called as an artifact."""
    cwd = posixpath.normpath(cwd)
    return posixpath.normpath(posixpath.join(cwd, path)).removeprefix(cwd + "/").lstrip("/")


def _is_text(text: str) -> bool:
    return 0 < len(text.encode()) <= messages.MAX_PATH and "\0" not in text


def _check_path(path: str) -> None:
    if not _is_text(path) or not {"", ".", ".."}.isdisjoint(path.split("/")):
        raise ProtocolError(f"it sent the artifact path '{printable(path, 200)}'")

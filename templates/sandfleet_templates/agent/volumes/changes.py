"""Sends what has changed in a volume since it was mounted, or since an earlier save, as a tar stream.

A folder that has changed comes with the names that are in it now, as in GNU tar's incremental archives.
A save leaves a *mark*: a file with a fingerprint of each entry as it was then.
"""

import os
import stat
import struct
import zlib
from bisect import bisect_left
from collections.abc import Generator, Iterator
from contextlib import closing, suppress

from .. import messages
from ..files.changes import KINDS, tar_entry
from ..files.reading import chunked, content
from ..files.tar import BLOCK
from ..server import CallRefused, Request, Server
from ..streams import Producer, Steps
from .mounts import WritableVolume, untouched_marker, write_whole

_LISTED_FOLDER = b"D"
_MARK = "mark-"
_REDIRECT = (
    "trusted.overlay.redirect"  # a stored folder was renamed, so files that are not in `upper` have moved
)
_FINGERPRINT = struct.Struct("=QQQ")


class VolumeChanges(Producer):
    """Its first message says whether it has the mark `since`. If not, it sends all since the mount."""

    def __init__(self, writable: dict[str, WritableVolume], server: Server, number: int) -> None:
        super().__init__(server, number)
        self._writable = writable
        self._before = _Fingerprints(b"")
        self._now: list[bytes] = []
        self._linked: dict[tuple[int, int], str] = {}
        self._current = ""

    def start(self, request: Request) -> None:
        self.subject = "read the volume"
        if not (volume := self._writable.get(request["id"])):
            raise CallRefused("it is not mounted")
        self._volume, self._since, self._mark = volume, request["since"], request["mark"]
        os.fchdir(volume.folder)
        if has_mark := os.path.exists(f"{_MARK}{self._since}"):
            with open(f"{_MARK}{self._since}", "rb") as file:
                self._before = _Fingerprints(file.read())
        self.send(messages.OPENED, b"%d" % has_mark)
        is_untouched = os.path.exists(untouched_marker(os.fstat(volume.upper))) and not os.listdir(
            volume.upper
        )
        self.produce(self._in_the_volume(chunked(self._archive(has_mark or not is_untouched))))

    def _in_the_volume(self, steps: Steps) -> Steps:
        """Other calls change the working folder between two steps."""
        with closing(steps):
            os.fchdir(self._volume.files)
            try:
                for step in steps:
                    yield step
                    os.fchdir(self._volume.files)
            except OSError as error:
                raise CallRefused(f"{self._current[2:1000]}: {error.strerror}") from None
        if self._mark:
            self._leave_mark()

    def _archive(self, may_have_changed: bool) -> Generator[bytes, None, None]:
        pending = [(".", False)] * may_have_changed  # each with whether its stored entries are new there too
        while pending:
            path, moved = pending.pop()
            self._current = path
            try:
                status = os.lstat(path)
            except FileNotFoundError:  # `upper` has its whiteout
                continue
            is_new = self._note(path, status.st_ino, status.st_ctime_ns) or moved
            if stat.S_ISDIR(status.st_mode):
                changed, was_moved = self._in_upper(path, status)
                names = _names_in(path) if is_new or was_moved else None
                yield b"" if names is None else _folder(path, status, names)
                moved = moved or was_moved
                pending += [(f"{path}/{name}", moved) for name in reversed(names or []) if moved]
                pending += [(f"{path}/{name}", False) for name in reversed(changed) if not moved]
            else:
                yield from self._member(path, status) if is_new else [b""]
        yield bytes(2 * BLOCK)

    def _note(self, path: str, inode: int, changed_at: int) -> bool:
        """Return whether the earlier save lacks it."""
        name = os.fsencode(path)
        self._now.append(
            found := _FINGERPRINT.pack(inode, changed_at, zlib.crc32(name) << 32 | zlib.adler32(name))
        )
        return found not in self._before

    def _in_upper(self, path: str, status: os.stat_result) -> tuple[list[str], bool]:
        """A folder's names that were written since the mount, and whether it has moved since the mark."""
        try:
            fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=self._volume.upper)
        except FileNotFoundError:
            return [], False
        try:
            return sorted(os.listdir(fd)), _REDIRECT in os.listxattr(fd) and self._note(
                path, status.st_ino, 0
            )
        finally:
            os.close(fd)

    def _member(self, path: str, status: os.stat_result) -> Iterator[bytes]:
        kind = KINDS.get(stat.S_IFMT(status.st_mode))
        first = self._linked.setdefault((status.st_dev, status.st_ino), path) if status.st_nlink > 1 else path
        if kind is None:  # a socket
            yield b""
        elif first != path:
            yield tar_entry(b"1", path, target=first)
        else:
            yield tar_entry(
                kind, path, path, status, os.readlink(path) if kind == b"2" else "", exact_time=True
            )
            if kind == b"0":
                with open(path, "rb", buffering=0) as file:
                    yield from content(file.fileno(), status.st_size)

    def _leave_mark(self) -> None:
        """The host goes on from this one, or from `since` if it fails to store the changes."""
        os.fchdir(self._volume.folder)
        for name in os.listdir("."):
            if name.startswith(_MARK) and name != f"{_MARK}{self._since}":
                os.unlink(name)
        with suppress(OSError):  # on a full disk, the next save sends more
            write_whole(f"{_MARK}{self._mark}", b"".join(sorted(self._now)))


def _names_in(folder: str) -> list[str]:
    """Without sockets, which are not saved: a stored file of that name would stay."""
    with os.scandir(folder) as entries:
        return sorted(
            each.name
            for each in entries
            if each.is_file(follow_symlinks=False)
            or not stat.S_ISSOCK(each.stat(follow_symlinks=False).st_mode)
        )


def _folder(path: str, status: os.stat_result, names: list[str]) -> bytes:
    listing = os.fsencode("\0".join(names))
    entry = tar_entry(_LISTED_FOLDER, path, path, status, size=len(listing), exact_time=True)
    return entry + listing + bytes(-len(listing) % BLOCK)


class _Fingerprints:
    """Sorted, and in their stored form, as the agent has little memory."""

    def __init__(self, stored: bytes) -> None:
        self._stored = stored

    def __contains__(self, wanted: bytes) -> bool:
        return (
            self._at(bisect_left(range(len(self._stored) // _FINGERPRINT.size), wanted, key=self._at))
            == wanted
        )

    def _at(self, index: int) -> bytes:
        return self._stored[index * _FINGERPRINT.size : (index + 1) * _FINGERPRINT.size]

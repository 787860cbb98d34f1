"""Reports the changes in a folder, as inotify tells them."""

import errno
import fcntl
import os
import select
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import suppress

from ..files.writing import NEW, REPLACEMENT, TEMPORARY
from ..server import Request
from ..system.kernel import check, libc
from .listing import describe
from .walking import Record, absolute, walk

_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
_DELETE_SELF, _MOVE_SELF, _UNMOUNT, _OVERFLOW, _IGNORED = 0x400, 0x800, 0x2000, 0x4000, 0x8000
_ONLY_FOLDER, _DONT_FOLLOW, _NOT_UNLINKED, _IS_FOLDER = 0x1000000, 0x2000000, 0x4000000, 0x40000000
_KINDS = {
    _CREATE: "created",
    _MOVED_TO: "created",
    _MODIFY: "modified",
    _ATTRIB: "attributes",
    _MOVED_FROM: "moved",
    _DELETE: "removed",
}
_WANTED = sum(_KINDS) | _DELETE_SELF | _MOVE_SELF | _ONLY_FOLDER | _NOT_UNLINKED
_HEADER = struct.Struct("iIII")  # watch, mask, cookie, length of the name
_WRITTEN = {NEW: "new", REPLACEMENT: "replaced"}
_FIONREAD = 0x541B
_CHECK_EVERY = 2.0
_GATHER = 0.05  # meanwhile the kernel joins equal events, such as those of a file's many writes


def watch(request: Request) -> Iterator[Record | None]:
    """Ends when the folder itself is moved or removed.

    Each byte from the descriptor `control` is counted in a record `caught_up`, after all earlier changes.
    """
    control = request.get("control")
    watches = _Watches(absolute(request), request["recursive"], request.get("entries", False), control)
    watches.add_all()
    yield _event("ready", watches.top, True)
    while True:
        yield None
        while not (readable := watches.wait(_CHECK_EVERY)):
            if watches.is_gone():
                yield _event("removed", watches.top, True)
                return
        asked = len(os.read(control, 4096)) if control is not None and control in readable else 0
        if not asked:
            time.sleep(_GATHER)
        for number, mask, cookie, name in watches.read():
            if mask & _OVERFLOW:
                watches.add_all()
                yield _event("missed", watches.top, True)
            elif number == watches.root and mask & (_DELETE_SELF | _MOVE_SELF | _UNMOUNT):
                yield _event("moved" if mask & _MOVE_SELF else "removed", watches.top, True)
                return
            elif mask & _IGNORED:
                watches.paths.pop(number, None)
            elif name.startswith(TEMPORARY):
                watches.note_temporary(name, mask, cookie)
            elif name and number in watches.paths:
                yield from watches.follow(os.path.join(watches.paths[number], name), mask, cookie)
        if asked:
            yield {"caught_up": asked}


def _event(kind: str, path: str, is_folder: bool, written: str | None = None) -> Record:
    more = {"written": written} if written else {}
    return {"event": {"kind": kind, "path": path, "is_folder": is_folder, **more}}


class _Watches:
    def __init__(self, top: str, recursive: bool, entries: bool, control: int | None) -> None:
        self.top, self._recursive, self._entries = top, recursive, entries
        self._writes: dict[int, str] = {}  # by cookie, the last rename with which a write ends
        self.paths: dict[int, str] = {}
        self._fd: int = libc.inotify_init1(0)
        check(self._fd, top)
        self._status, self._poll = os.stat(top), select.poll()
        self._poll.register(self._fd, select.POLLIN)
        if control is not None:
            self._poll.register(control, select.POLLIN)

    def wait(self, seconds: float) -> list[int]:
        return [fd for fd, _ in self._poll.poll(seconds * 1000)]

    def is_gone(self) -> bool:
        """The kernel tells nothing while a process still works in it, nor if a folder above it moves."""
        try:
            return not os.path.samestat(self._status, os.stat(self.top))
        except OSError:
            return True

    def add_all(self) -> None:
        self.root = self._add(self.top, _WANTED)
        for _ in self._add_beneath(self.top) if self._recursive else ():
            pass

    def _add(self, path: str, mask: int) -> int:
        number: int = libc.inotify_add_watch(self._fd, os.fsencode(path), mask)
        check(number, path)
        self.paths[number] = path
        return number

    def _try_to_add(self, path: str) -> bool:
        """False for a folder that is gone again, or that the user cannot read."""
        try:
            self._add(path, _WANTED | _DONT_FOLLOW)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM):
                raise ValueError("it has more folders than the guest can watch") from None
            return False
        return True

    def _add_beneath(self, top: str) -> Iterator[Record]:
        """Each folder is watched before it is read, so that nothing falls between the two."""
        folders = [top]
        while folders:
            try:
                for visit in walk(folders.pop(), 1):
                    is_folder = bool(visit.status and stat.S_ISDIR(visit.status.st_mode))
                    if not visit.name.startswith(TEMPORARY):
                        status = visit.status
                        has_content = status and stat.S_ISREG(status.st_mode) and status.st_size
                        yield self._change("created", visit.path, is_folder, "new" if has_content else None)
                        if is_folder and self._try_to_add(visit.path):
                            folders.append(visit.path)
            except OSError:
                continue

    def read(self) -> Iterator[tuple[int, int, int, str]]:
        """All that the kernel has queued."""
        [size] = struct.unpack("i", fcntl.ioctl(self._fd, _FIONREAD, bytes(4)))
        data, at = os.read(self._fd, size) if size else b"", 0
        while at < len(data):
            number, mask, cookie, length = _HEADER.unpack_from(data, at)
            at += _HEADER.size + length
            yield number, mask, cookie, os.fsdecode(data[at - length : at].rstrip(b"\0"))

    def note_temporary(self, name: str, mask: int, cookie: int) -> None:
        for ending, how in _WRITTEN.items():
            if mask & _MOVED_FROM and name.endswith(ending):
                self._writes = {cookie: how}

    def _change(self, kind: str, path: str, is_folder: bool, written: str | None) -> Record:
        record = _event(kind, path, is_folder, written)
        if self._entries and kind not in ("moved", "removed"):
            with suppress(OSError):
                record |= describe(path, os.lstat(path))
        return record

    def follow(self, path: str, mask: int, cookie: int) -> Iterator[Record]:
        is_folder, written = bool(mask & _IS_FOLDER), self._writes.get(cookie)
        yield from (
            self._change(kind, path, is_folder, written) for bit, kind in _KINDS.items() if mask & bit
        )
        if not (is_folder and self._recursive):
            return
        if mask & _MOVED_FROM:
            for number in [each for each, known in self.paths.items() if f"{known}/".startswith(f"{path}/")]:
                libc.inotify_rm_watch(self._fd, number)
                del self.paths[number]
        elif mask & (_CREATE | _MOVED_TO) and self._try_to_add(path):
            yield from self._add_beneath(path)

"""Sends all that was changed since the boot, as a layer of a container image."""

import os
import stat
from collections.abc import Generator, Iterator
from contextlib import suppress

from ..builds.mounts import overlay_folders
from ..server import Request, Server
from ..streams import Producer
from .reading import chunked, content, header

_MOUNTED_BY_AGENT = ("/proc", "/sys", "/dev", "/etc/hosts", "/etc/resolv.conf", "/etc/machine-id")
KINDS = {
    stat.S_IFREG: b"0",
    stat.S_IFLNK: b"2",
    stat.S_IFCHR: b"3",
    stat.S_IFBLK: b"4",
    stat.S_IFDIR: b"5",
    stat.S_IFIFO: b"6",
}
# A folder with one of these was made anew or renamed, so the image's folder of that name does not show in it.
_REPLACES = {"trusted.overlay.opaque", "trusted.overlay.redirect"}


class Changes(Producer):
    def __init__(self, upper: int, server: Server, number: int) -> None:
        super().__init__(server, number)
        self._upper = upper
        self._root = ""  # where the changed files are seen
        self._left_out: set[str] = set()
        self._linked: dict[tuple[int, int], str] = {}
        self._unsent: list[bytes] = []

    def start(self, request: Request) -> None:
        self.subject = "send what has changed"
        if "mount" in request:
            self._root, upper = overlay_folders(request["mount"])
            self._upper = os.open(upper, os.O_RDONLY)
        else:
            self._leave_out(*_MOUNTED_BY_AGENT, *request["without"])
        self.produce(chunked(self._layer()))

    def _leave_out(self, *paths: str) -> None:
        for path in filter(os.path.lexists, paths):
            folder, name = os.path.split(path)
            self._left_out.add(os.path.join(os.path.realpath(folder), name))

    def _layer(self) -> Generator[bytes, None, None]:
        yield from self._changed_in("")
        yield bytes(1024)

    def _changed_in(self, folder: str) -> Iterator[bytes]:
        fd = os.open(f".{folder}", os.O_RDONLY, dir_fd=self._upper)
        try:
            if _REPLACES.intersection(os.listxattr(fd)):
                marker = tar_entry(b"0", f"{folder}/.wh..wh..opq")
                if self._unsent:  # it goes when its folder does
                    self._unsent[-1] += marker
                else:
                    yield marker
                yield from self._all_in(folder)
                return
            for name in sorted(os.listdir(fd)):
                status = os.lstat(name, dir_fd=fd)
                if f"{folder}/{name}" in self._left_out:
                    continue
                if stat.S_ISCHR(status.st_mode) and not status.st_rdev:
                    yield from self._send(tar_entry(b"0", f"{folder}/.wh.{name}"))
                else:
                    yield from self._member(f"{folder}/{name}", whole=False)
        finally:
            os.close(fd)

    def _all_in(self, folder: str) -> Iterator[bytes]:
        for name in sorted(os.listdir(self._root + folder)):
            if f"{folder}/{name}" not in self._left_out:
                yield from self._member(f"{folder}/{name}", whole=True)

    def _member(self, path: str, *, whole: bool) -> Iterator[bytes]:
        status = os.lstat(seen := self._root + path)
        if (kind := KINDS.get(stat.S_IFMT(status.st_mode))) is None:  # a socket
            return
        if kind == b"5":
            self._unsent.append(tar_entry(kind, path, seen, status))
            # One that may be there only for what is left out goes only with something else in it.
            if not any(each.startswith(f"{path}/") for each in self._left_out):
                yield from self._send(b"")
            yield from self._all_in(path) if whole else self._changed_in(path)
            del self._unsent[-1:]
        elif (
            status.st_nlink > 1
            and (first := self._linked.setdefault((status.st_dev, status.st_ino), path)) != path
        ):
            yield from self._send(tar_entry(b"1", path, target=first))
        else:
            yield from self._send(
                tar_entry(kind, path, seen, status, os.readlink(seen) if kind == b"2" else "")
            )
            if kind == b"0":
                with open(seen, "rb", buffering=0) as file:
                    yield from content(file.fileno(), status.st_size)

    def _send(self, entry: bytes) -> Iterator[bytes]:
        folders, self._unsent = self._unsent, []
        yield b"".join([*folders, entry])


def tar_entry(
    kind: bytes,
    path: str,
    seen: str = "",
    status: os.stat_result | None = None,
    target: str = "",
    *,
    size: int = 0,
    exact_time: bool = False,
) -> bytes:
    name, link = os.fsencode(path), os.fsencode(target)
    fields = {key: text for key, text in ((b"path", name), (b"linkpath", link)) if len(text) > 100}
    if status is None:
        return _extended(fields) + header(kind, name, link, 0, 0, 0)
    fields |= {
        key: b"%d" % number for key, number in ((b"uid", status.st_uid), (b"gid", status.st_gid)) if number
    }
    if exact_time:
        fields[b"mtime"] = b"-" * (status.st_mtime_ns < 0) + b"%d.%09d" % divmod(
            abs(status.st_mtime_ns), 10**9
        )
    with suppress(OSError):
        for key in os.listxattr(seen, follow_symlinks=False):
            fields[b"SCHILY.xattr." + os.fsencode(key)] = os.getxattr(seen, key, follow_symlinks=False)
    size, mode = status.st_size if kind == b"0" else size, stat.S_IMODE(status.st_mode)
    return _extended(fields) + header(kind, name, link, mode, size, int(status.st_mtime), status.st_rdev)


def _extended(fields: dict[bytes, bytes]) -> bytes:
    """A pax header, in which each record starts with its own length."""
    records = b""
    for key, value in fields.items():
        rest = b" %s=%s\n" % (key, value)
        records += b"%d%s" % (len(rest) + len(str(len(rest) + len(str(len(rest))))), rest)
    return records and header(b"x", b"pax", b"", 0, len(records), 0) + records + bytes(-len(records) % 512)

"""Mounts volumes. A writable one is an overlay of its stored files, with the changes on the VM's own disk.

So a snapshot or a rescued disk has those changes, and a table beside them says how to mount them again.
"""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from ..boot.image import WRITABLE_DRIVE
from ..files.writing import enter_context, make_folders
from ..server import AgentCall, CallRefused, Request, Server
from ..system import kernel, spare
from ..system.users import ROOT, GuestUser

_STAGE = "/dev/.volumes"  # there only while they are being mounted
_FOLDERS = f"{_STAGE}/disk/volumes"
_TABLE = f"{_FOLDERS}/table"
_FIRST_PARTITION = 2

Mount = dict[
    str, Any
]  # `id`, `path`, `writable`, and the `offset` and `size` of its stored files, if it has any


class WritableVolume(NamedTuple):
    """Descriptors, which show no mount that lies inside the volume, and which no unmount takes away."""

    files: int
    upper: int
    folder: int  # that has `upper`


class MountVolumes(AgentCall):
    """Without `mounts`, those of the table, for a guest that has booted from a kept disk."""

    def __init__(self, writable: dict[str, WritableVolume], server: Server, number: int) -> None:
        super().__init__(server, number)
        self._writable = writable

    def start(self, request: Request) -> None:
        self.subject = "mount the volumes"
        with _staged():
            table = _read_table()
            if "mounts" in request:
                user = enter_context(request)
                new = [
                    each | {"path": _place(each["path"], request["home"] or user.home)}
                    for each in request["mounts"]
                ]
                for mount in sorted(new, key=lambda each: str(each["path"])):  # outer ones first
                    self._mount(mount, len(table), user)
                    table.append(mount)
                write_whole(_TABLE, json.dumps(table).encode())
            else:
                for index, mount in enumerate(table):
                    with suppress(OSError, CallRefused):  # the rest of its files must open even so
                        self._mount(mount, index, ROOT)
        self.finish()

    def _mount(self, mount: Mount, index: int, user: GuestUser) -> None:
        self.subject = f"mount a volume at {mount['path']}"
        os.mkdir(shown := f"{_STAGE}/{index}")
        if mount.get("size"):
            device = spare.device(_FIRST_PARTITION + index, mount["offset"], mount["size"])
            kernel.mount(device, shown, "ext4", kernel.MS_RDONLY | kernel.MS_NODEV)
        else:
            kernel.mount("tmpfs", shown, "tmpfs", kernel.MS_RDONLY, "mode=755")
        if mount["writable"]:
            shown = self._overlay(mount["id"], shown, user)
        make_folders(mount["path"], user)
        kernel.mount(shown, mount["path"], flags=kernel.MS_BIND)

    def _overlay(self, id: str, lower: str, user: GuestUser) -> str:
        folder, shown = f"{_FOLDERS}/{id}", f"{lower}-writable"
        if is_new := not os.path.exists(upper := f"{folder}/upper"):
            os.makedirs(upper)
            os.chown(upper, user.uid, user.gid)
            _copy_attributes(lower, upper)
        for each in (shown, f"{folder}/work"):
            os.makedirs(each, exist_ok=True)
        layers = f"lowerdir={lower},upperdir={upper},workdir={folder}/work"
        kernel.mount("overlay", shown, "overlay", kernel.MS_NOATIME, f"{layers},redirect_dir=on,xino=on")
        if is_new:
            os.mknod(f"{folder}/{untouched_marker(os.stat(upper))}")
        self._writable[id] = WritableVolume(*(os.open(each, os.O_RDONLY) for each in (shown, upper, folder)))
        return shown


def untouched_marker(upper: os.stat_result) -> str:
    """The name of a file that is beside `upper` if that folder itself has not changed since the mount."""
    return f"untouched-{upper.st_ctime_ns}"


def _copy_attributes(source: str, target: str) -> None:
    """An overlay's top folder shows those of its upper layer alone."""
    status = os.stat(source)
    for name in os.listxattr(source):
        os.setxattr(target, name, os.getxattr(source, name))
    os.chmod(target, stat.S_IMODE(status.st_mode))
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _place(path: str, home: str) -> str:
    if (place := os.path.realpath(home + path[1:] if f"{path}/".startswith("~/") else path)) == "/":
        raise CallRefused(f"{path} is the root folder")
    return place


@contextmanager
def _staged() -> Iterator[None]:
    with ExitStack() as stack:
        os.mkdir(_STAGE, 0o700)
        stack.callback(os.rmdir, _STAGE)
        kernel.mount("tmpfs", _STAGE, "tmpfs", options="mode=700")
        stack.callback(kernel.unmount, _STAGE)
        kernel.mount("", _STAGE, flags=kernel.MS_PRIVATE)  # under systemd, mounts are shared
        os.mkdir(disk := os.path.dirname(_FOLDERS))
        kernel.mount(WRITABLE_DRIVE, disk, "ext4", kernel.MS_NOATIME)
        os.makedirs(_FOLDERS, exist_ok=True)
        yield


def _read_table() -> list[Mount]:
    if not os.path.exists(_TABLE):
        return []
    with open(_TABLE, "rb") as file:
        return list(json.load(file))


def write_whole(path: str, content: bytes) -> None:
    with open(draft := f"{path}.draft", "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.rename(draft, path)

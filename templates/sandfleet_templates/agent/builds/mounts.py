"""Gives a RUN its mounts, and takes them away again so that nothing of them is in its layer."""

import os
from contextlib import suppress
from typing import Any

from ..boot.image import WRITABLE_DRIVE
from ..messages import BUILD_AREA, MOUNTED_ITEM
from ..server import AgentCall, Request, Server
from ..system import kernel

_DRIVE, _DISK, _MEMORY = (f"{BUILD_AREA}/{name}" for name in ("drive", "disk", "memory"))
_MS_REMOUNT = 32
_NIC = "/sys/class/net/eth0/device"

_MadePaths = list[tuple[str, os.stat_result]]  # outer ones first, each with its folder as that was before


def overlay_folders(number: int) -> tuple[str, str]:
    """Where the drive's folder of that number is shown writable, and where the changes to it are."""
    return f"{BUILD_AREA}/{number}", f"{_DISK}/mounts/{number}/upper"


class StepMounts:
    def __init__(self) -> None:
        self._mounted: list[tuple[str, _MadePaths]] = []

    def add(self, mounts: list[dict[str, Any]]) -> None:
        """Outer ones come first. Each is writable until all have their mount points."""
        placed = [(self._add(index, mount), mount["writable"]) for index, mount in enumerate(mounts)]
        for target, writable in placed:
            if not writable:
                kernel.mount("", target, flags=_MS_REMOUNT | kernel.MS_BIND | kernel.MS_RDONLY)

    def _add(self, index: int, mount: dict[str, Any]) -> str:
        if "folder" in mount:
            source = f"{_overlay(mount['folder'])}/{MOUNTED_ITEM}"
        elif "content" in mount:
            source = _secret_file(index, mount)
        else:
            os.makedirs(source := f"{BUILD_AREA}/tmpfs-{index}")
            size = f"size={mount['size']}" if mount["size"] else ""
            kernel.mount("tmpfs", source, "tmpfs", kernel.MS_NOSUID, size)
        target: str = os.path.realpath(mount["target"])
        made = _make_mount_point(target, is_folder=os.path.isdir(source))
        kernel.mount(source, target, flags=kernel.MS_BIND)
        self._mounted.append((target, made))
        return target

    def remove(self) -> None:
        for target, made in reversed(self._mounted):
            with suppress(OSError):  # the command may have done so
                kernel.unmount(target)
            _remove_mount_point(made)


def _make_mount_point(path: str, *, is_folder: bool) -> _MadePaths:
    if os.path.lexists(path):
        return []
    made = _make_mount_point(folder := os.path.dirname(path), is_folder=True)
    made.append((path, os.stat(folder)))
    if is_folder:
        os.mkdir(path)
    else:
        os.mknod(path, 0o644)
    return made


def _remove_mount_point(made: _MadePaths) -> None:
    """What the command has put something in stays."""
    for path, before in reversed(made):
        with suppress(OSError):
            if os.path.isdir(path):
                os.rmdir(path)
            elif not os.lstat(path).st_size:
                os.unlink(path)
            os.utime(os.path.dirname(path), ns=(before.st_atime_ns, before.st_mtime_ns))


def _overlay(number: int) -> str:
    shown, upper = overlay_folders(number)
    if not os.path.exists(shown):
        if not os.path.exists(_DISK):
            os.mkdir(_DISK)
            kernel.mount(WRITABLE_DRIVE, _DISK, "ext4", kernel.MS_NOATIME)
        for folder in (shown, upper, work := f"{upper}-work"):
            os.makedirs(folder)
        layers = f"lowerdir={_DRIVE}/{number},upperdir={upper},workdir={work},redirect_dir=on"
        kernel.mount("overlay", shown, "overlay", kernel.MS_NOATIME, layers)
    return shown


def _secret_file(index: int, mount: dict[str, Any]) -> str:
    os.makedirs(_MEMORY, 0o700, exist_ok=True)
    with open(path := f"{_MEMORY}/{index}", "wb") as file:
        file.write(mount["content"].encode())
    os.chown(path, mount["uid"], mount["gid"])
    os.chmod(path, mount["mode"])
    return path


class BeginStep(AgentCall):
    def __init__(self, mounts: StepMounts, server: Server, number: int) -> None:
        super().__init__(server, number)
        self._mounts = mounts

    def start(self, request: Request) -> None:
        self.subject = "give the step its mounts"
        os.makedirs(BUILD_AREA, exist_ok=True)
        os.chmod(BUILD_AREA, 0o700)
        self._mounts.add(request["mounts"])
        if request["offline"] and os.path.exists(_NIC):
            kernel.write(f"{_NIC}/driver/unbind", os.path.basename(os.readlink(_NIC)).encode())
        self.finish()


class EndStep(AgentCall):
    def __init__(self, mounts: StepMounts, server: Server, number: int) -> None:
        super().__init__(server, number)
        self._mounts = mounts

    def start(self, request: Request) -> None:
        self.subject = "remove the step's mounts"
        self._mounts.remove()
        self.finish()

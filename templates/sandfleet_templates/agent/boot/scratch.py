"""A throwaway view of the guest's files and network, for commands that must leave nothing behind."""

import contextlib
import os
import socket
from collections.abc import Iterator

from ..system import kernel
from . import network
from .init_layer import KERNEL_FOLDERS

_AREA = "/dev/shm"


class Scratch:
    def __init__(self) -> None:
        """In the image's namespaces, while /proc is still the agent's."""
        self._own = [os.open(f"/proc/self/ns/{name}", os.O_RDONLY) for name in ("mnt", "ipc", "uts", "net")]
        self._oom_score = os.open("/proc/self/oom_score_adj", os.O_WRONLY)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """What is started within keeps that view. Its writes go to memory, and end with its last process."""
        kernel.unshare(kernel.CLONE_NEWNS | kernel.CLONE_NEWIPC | kernel.CLONE_NEWUTS | kernel.CLONE_NEWNET)
        try:
            os.pwrite(self._oom_score, b"1000", 0)  # or the kernel might kill a template's service for it
            with socket.socket() as control:
                network.switch_on(control, "lo")
            kernel.mount("", "/", flags=kernel.MS_REC | kernel.MS_PRIVATE)
            kernel.mount("tmpfs", _AREA, "tmpfs")
            upper, work, root = folders = [f"{_AREA}/{name}" for name in ("upper", "work", "root")]
            for folder in folders:
                os.mkdir(folder)
            kernel.mount("overlay", root, "overlay", options=f"lowerdir=/,upperdir={upper},workdir={work}")
            for folder in KERNEL_FOLDERS:
                kernel.mount(folder, root + folder, flags=kernel.MS_BIND | kernel.MS_REC)
            kernel.mount("tmpfs", root + _AREA, "tmpfs")
            kernel.mount("mqueue", f"{root}/dev/mqueue", "mqueue")
            kernel.replace_root(root)
            yield
        finally:
            os.pwrite(self._oom_score, b"0", 0)
            for namespace in self._own:
                kernel.setns(namespace)

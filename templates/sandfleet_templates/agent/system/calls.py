"""Calls that configure a running guest: its clock, entropy, name and mounts."""

import fcntl
import json
import os
import socket
import struct
import time

from .. import messages
from ..files.writing import make_folders
from ..server import AgentCall, Request, Server
from . import kernel
from .boot import SPARE_DRIVE, IdentityFiles
from .users import ROOT

_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207


class SetClockAndIdentity(AgentCall):
    """Sets the clock, and where given the entropy and identity that tell one clone from another."""

    def __init__(self, random: int, identity: IdentityFiles, server: Server, number: int) -> None:
        super().__init__(server, number)
        self._random = random
        self._identity = identity

    def start(self, request: Request) -> None:
        self.subject = "set the guest's clock, entropy and name"
        time.clock_settime_ns(time.CLOCK_REALTIME, request["time"])
        if "entropy" in request:
            # Debian's cloud kernel has no VMGenID driver, and would keep its old key for up to a minute.
            seed = bytes.fromhex(request["entropy"])
            fcntl.ioctl(self._random, _RNDADDENTROPY, struct.pack("ii", 8 * len(seed), len(seed)) + seed)
            fcntl.ioctl(self._random, _RNDRESEEDCRNG)
        if "name" in request:
            name = request["name"].encode()
            socket.sethostname(name)
            os.write(self._identity.hosts, b"127.0.1.1\t%s\n" % name)
            size = os.pwrite(self._identity.machine_id, f"{request['machine_id']}\n".encode(), 0)
            os.ftruncate(self._identity.machine_id, size)
        self.finish()


class Unmount(AgentCall):
    def start(self, request: Request) -> None:
        self.subject = f"unmount {request['path']}"
        kernel.unmount(request["path"])
        self.finish()


class MountSpare(AgentCall):
    def start(self, request: Request) -> None:
        self.subject = f"mount the read-only drive at {request['path']}"
        make_folders(request["path"], ROOT)
        kernel.mount(SPARE_DRIVE, request["path"], "ext4", kernel.MS_RDONLY | kernel.MS_NODEV)
        if os.path.exists(places := f"{request['path']}/{messages.PLACES}"):
            with open(places, "rb") as file:
                for name, place in json.load(file):
                    self.subject = f"show a read-only input at {place}"
                    _bind_mount(f"{request['path']}/{name}", place)
        self.finish()


def _bind_mount(source: str, place: str) -> None:
    if os.path.isdir(source):
        make_folders(place, ROOT)
    elif not os.path.exists(place):
        make_folders(os.path.dirname(place), ROOT)
        os.mknod(place, 0o644)
    kernel.mount(source, place, flags=kernel.MS_BIND)

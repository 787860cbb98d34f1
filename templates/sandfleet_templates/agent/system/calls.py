"""Calls that configure a running guest: its clock, entropy, name and mounts."""

import fcntl
import json
import os
import struct
import time

from .. import messages
from ..boot.identity import GuestIdentity
from ..boot.init_layer import InitLayer
from ..files import repositories
from ..files.writing import make_folders
from ..server import AgentCall, Request, Server
from . import kernel, spare, workspace
from .users import ROOT

_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207


class SetClockAndIdentity(AgentCall):
    """Sets the clock, and where given the entropy and identity that tell one clone from another."""

    def __init__(self, random: int, identity: GuestIdentity, server: Server, number: int) -> None:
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
            self._identity.rename(request["name"].encode(), request["machine_id"].encode())
        self.finish()


class PrepareBuildStep(AgentCall):
    """Takes away what a step does not find under Docker, and so might trip over or copy into its layer."""

    def __init__(self, layer: InitLayer, server: Server, number: int) -> None:
        super().__init__(server, number)
        self._layer = layer

    def start(self, request: Request) -> None:
        self.subject = "prepare the guest for a build"
        repositories.switch_off()
        workspace.switch_off()
        self._layer.remove_optional()
        kernel.write("/proc/sys/vm/drop_caches", b"2")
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
        kernel.mount(spare.inputs_device(), request["path"], "ext4", kernel.MS_RDONLY | kernel.MS_NODEV)
        if os.path.exists(places := f"{request['path']}/{messages.PLACES}"):
            with open(places, "rb") as file:
                for name, place in json.load(file):
                    self.subject = f"show a read-only input at {place}"
                    _bind_mount(f"{request['path']}/{name}", place)
        if os.path.exists(markers := f"{request['path']}/{messages.REPOSITORY_MARKERS}"):
            with open(markers, "rb") as file:
                repositories.trust(repositories.find(json.load(file)))
        self.finish()


def _bind_mount(source: str, place: str) -> None:
    if os.path.isdir(source):
        make_folders(place, ROOT)
    elif not os.path.exists(place):
        make_folders(os.path.dirname(place), ROOT)
        os.mknod(place, 0o644)
    kernel.mount(source, place, flags=kernel.MS_BIND)

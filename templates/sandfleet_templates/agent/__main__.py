"""Brings the guest up, then serves the host until the VM ends."""

import gc
import os
from functools import partial

from . import messages, ports
from .boot import image
from .builds.mounts import BeginStep, EndStep, StepMounts
from .commands.calls import Disown, Kill, Prime, Resize, SendSignal, Spawn
from .commands.cgroups import CommandCgroups
from .commands.holding import HoldCommands
from .commands.launch import AuditLogin
from .commands.thrashing import ThrashGuard
from .connections import Connect
from .containers.services import ComposeServices
from .files.artifacts import Collect
from .files.changes import Changes
from .files.checkouts import PlaceInputs
from .files.reading import PackFolder, ReadFile, StatFile
from .files.unpacking import Unpack
from .files.writing import WriteFile
from .filesystem.call import FileOperation
from .filesystem.watchers import WatcherCall
from .loop import Loop
from .server import Server
from .system.calls import MountSpare, PrepareBuildStep, SetClockAndIdentity, Unmount
from .system.disk import GrowDisk, open_drive_size
from .system.facts import DescribeUser, KernelCounters, ReadCounters
from .system.sync import Sync
from .volumes.changes import VolumeChanges
from .volumes.mounts import MountVolumes, WritableVolume


def main() -> None:
    image.prepare()
    listener = ports.listen() if ports.has_vsock() else None
    port = None if listener else ports.open_serial()
    random = os.open("/dev/urandom", os.O_WRONLY)
    loop = Loop()
    cgroups = CommandCgroups()
    ThrashGuard(cgroups.folder, loop)
    login, services = AuditLogin(), ComposeServices(cgroups.folder)
    drive_size, counters = open_drive_size(), KernelCounters()
    init, identity, layer, upper, scratch = image.enter_image()
    cgroups.tidy()
    step_mounts = StepMounts()
    volumes: dict[str, WritableVolume] = {}
    server = Server(
        loop,
        port,
        {
            "settle": partial(SetClockAndIdentity, random, identity),
            "spawn": partial(Spawn, cgroups, init, login),
            "prime": partial(Prime, scratch, cgroups, init, login),
            "kill": partial(Kill, cgroups),
            "disown": Disown,
            "changes": partial(Changes, upper),
            "begin_step": partial(BeginStep, step_mounts),
            "end_step": partial(EndStep, step_mounts),
            "signal": SendSignal,
            "resize": Resize,
            "connect": Connect,
            "stat": StatFile,
            "read": ReadFile,
            "pack": PackFolder,
            "files": partial(FileOperation, cgroups, {}),
            "watcher": partial(WatcherCall, cgroups, {}),
            "user": DescribeUser,
            "counters": partial(ReadCounters, counters, upper),
            "sync": partial(Sync, upper),
            "hold": partial(HoldCommands, cgroups.folder),
            "volumes": partial(MountVolumes, volumes),
            "volume_changes": partial(VolumeChanges, volumes),
            "grow": partial(GrowDisk, drive_size, upper),
            "write": WriteFile,
            "unpack": Unpack,
            "place": partial(PlaceInputs, upper),
            "collect": Collect,
            "mount": MountSpare,
            "unmount": Unmount,
            "build": partial(PrepareBuildStep, layer),
        },
        services,
    )

    def report_loss() -> None:
        loop.unwatch(init.pidfd)
        server.send(messages.LOST, messages.NOTICE, init.cause_of_death().encode())

    loop.watch(init.pidfd, report_loss)
    if listener:
        loop.watch(listener.fileno(), partial(ports.answer, listener, server.attach))
    gc.freeze()  # a collection would write to every object, and so copy their pages in each clone
    server.run()


if __name__ == "__main__":
    main()

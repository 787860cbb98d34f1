"""Brings the guest up, then serves the host until the VM ends."""

import gc
import os
from functools import partial

from . import messages, ports, system
from .archive import Unpack
from .artifacts import Collect
from .cgroups import Cgroups
from .changes import Changes
from .checkouts import Place
from .commands import Disown, Kill, Resize, Signal, Spawn
from .connections import Connect
from .files import WriteFile
from .loop import Loop
from .pressure import ThrashGuard
from .reading import Pack, ReadFile, Stat
from .server import Server
from .settle import MountSpare, Settle, Unmount
from .sync import Sync


def main() -> None:
    system.prepare()
    listener = ports.listen() if ports.has_vsock() else None
    port = None if listener else ports.open_serial()
    random = os.open("/dev/urandom", os.O_WRONLY)
    loop = Loop()
    cgroups = Cgroups()
    ThrashGuard(cgroups.folder, loop)
    init, identity, upper = system.enter_image()
    cgroups.tidy()
    server = Server(
        loop,
        port,
        {
            "settle": partial(Settle, random, identity),
            "spawn": partial(Spawn, cgroups, init),
            "kill": partial(Kill, cgroups),
            "disown": Disown,
            "changes": partial(Changes, upper),
            "signal": Signal,
            "resize": Resize,
            "connect": Connect,
            "stat": Stat,
            "read": ReadFile,
            "pack": Pack,
            "sync": Sync,
            "write": WriteFile,
            "unpack": Unpack,
            "place": partial(Place, upper),
            "collect": Collect,
            "mount": MountSpare,
            "unmount": Unmount,
        },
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

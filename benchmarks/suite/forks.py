"""The rows that fork a VM, reset it, or freeze and resume it."""

import asyncio
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from sandfleet_workers.vm.factory import MachineFactory
from tests.support import vms
from tests.support.processes import wait_until
from tests.support.snapshots import captured

from .bare import COMMAND, SHAPE, TEMPLATE
from .bench import exec_in
from .row import Figure, Row, take_turns, timed

_CASES = [(4, 0), (256, 0), (4, 1024)]  # MiB changed in memory, and written to the disk


class _Capture(NamedTuple):
    pause: float  # ms
    whole: float
    full_save: float
    pages: float  # MiB


def pause(bench):
    """The parent's pause in a fork, with 4 and 256 MiB of its memory changed, and with 1 GiB on its disk."""
    with bench.folder() as folder:
        bench.lend_snapshot(folder)
        machines = MachineFactory(bench.driver, bench.kit, folder, deadline_scale=vms.DEADLINE_SCALE)
        rounds = [[bench.run(_capture(machines, *case)) for case in _CASES] for _ in range(bench.size(5, 1))]
    small, large, written = (
        _Capture(*map(statistics.median, zip(*samples, strict=True))) for samples in zip(*rounds, strict=True)
    )
    return Row(
        [
            Figure("a fork's pause, 256 MiB changed", large.pause, "4 MiB", small.pause, "ms", at_most=3),
            Figure("a fork's pause, 1 GiB on disk", written.pause, "none", small.pause, "ms", at_most=1.5),
            Figure("a fork's pause, 4 MiB changed", small.pause, "a full save", small.full_save, "ms", 0.1),
        ],
        {
            f"{name}_{fact}": value
            for name, capture in {"small": small, "large": large}.items()
            for fact, value in {"capture_ms": capture.whole, "pages_mib": capture.pages}.items()
        },
    )


async def _capture(machines, changed, written):
    async with vms.holding(machines.restore(vms.stock(TEMPLATE), SHAPE)) as machine:
        if written:  # past the page cache, which would otherwise turn this into changed memory
            await vms.shell(machine, f"dd if=/dev/zero of=big bs=256k count={written * 4} oflag=direct")
        fill = f"dd if=/dev/urandom of=/dev/shm/changed bs=64k count={changed * 16}"
        await vms.shell(machine, f"mount -o remount,size=400M /dev/shm && {fill}")
        began = time.perf_counter()
        async with captured(machines, machine) as snapshot:
            whole, pages = time.perf_counter() - began, sum(part.size for part in snapshot.manifest.memory)
        full_save = await _save_in_full(machine, machines.folder / "full")
    return _Capture(snapshot.paused * 1000, whole * 1000, full_save, pages / 2**20)


async def _save_in_full(machine, path):
    """Milliseconds that QEMU itself takes to save the paused guest to a file, with no limit on its rate."""
    await machine.pause()
    qmp = machine.vm._qmp
    with open(path, "wb") as file:
        socket.send_fds(qmp._socket, [b" "], [file.fileno()])
        await qmp.call("getfd", {"fdname": "full"})
    await qmp.call("migrate-set-capabilities", {"capabilities": [{"capability": "events", "state": False}]})
    await qmp.call("migrate-set-parameters", {"max-bandwidth": 1 << 40})
    await qmp.call("migrate", {"uri": "fd:full"})
    while (progress := await qmp.call("query-migrate")).get("status") != "completed":
        if progress.get("status") == "failed":
            raise RuntimeError(f"the full save failed: {progress}")
        await asyncio.sleep(0.05)
    path.unlink()
    return progress["total-time"]


def fork(bench):
    """`Sandbox.fork(8)` until each child has run `true`, against `fork(1)`."""

    def forking(count):
        children = []

        def fork_and_ask():
            children.extend(parent.fork(count))
            list(threads.map(exec_in, children))

        milliseconds = timed(fork_and_ask)
        for child in children:
            child.destroy()
        wait_until(lambda: len(fleet.vms()) == 1, "the children to go")
        return milliseconds

    with (
        bench.fleet(pool_size=0, slots=9) as fleet,
        fleet.client.sandbox(template=TEMPLATE) as parent,
        ThreadPoolExecutor(8) as threads,
    ):
        fleet.settle()
        eight, one = take_turns(bench.size(9, 1), lambda: forking(8), lambda: forking(1))
    return Row([Figure("`fork(8)` until all answer", eight, "`fork(1)`", one, "ms", at_most=3)])


def thaw(bench):
    """The next `true` in a sandbox that was frozen on this worker, against a pool miss."""

    def wake():
        milliseconds = timed(lambda: exec_in(box, COMMAND))
        box.freeze()
        wait_until(lambda: not fleet.vms(), "the VM to go")
        return milliseconds

    with bench.fleet(pool_size=0) as fleet, fleet.client.sandbox(template=TEMPLATE) as box:
        fleet.settle()
        woken, missed = take_turns(bench.size(15, 1), wake, lambda: fleet.cold("restore"))
    return Row([Figure("a frozen sandbox's next command", woken, "a pool miss", missed, "ms", at_most=1.2)])


def reset(bench):
    """`Sandbox.reset` to a snapshot and the next `true`, against a pool miss."""

    def episode():
        exec_in(box, "echo played > state")
        milliseconds = timed(lambda: (box.reset(snapshot.id), exec_in(box, COMMAND)))
        exec_in(box, "test ! -e state")
        return settled(milliseconds)

    def settled(milliseconds):
        wait_until(lambda: len(fleet.vms()) == 1, "the other VM to go")
        return milliseconds

    with bench.fleet(pool_size=0) as fleet, fleet.client.sandbox(template=TEMPLATE) as box:
        snapshot = box.snapshot()
        fleet.settle()
        again, missed = take_turns(bench.size(15, 1), episode, lambda: settled(fleet.time_job("restore")))
    return Row([Figure("`reset` and the next command", again, "a pool miss", missed, "ms", at_most=1.2)])

"""The parent's pause in a fork of a 512M guest, beside a full save of its memory, and the snapshot's size.

    python -m benchmarks.fork [--rounds N]

Each measurement has a fresh clone, which first fills some of its memory with random bytes. The cases take
turns, so that all meet the same load. Exits with 1 if a target is missed.
"""

import argparse
import asyncio
import os
import socket
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from sandfleet_store.objects import open_store
from tests.support.snapshots import (
    fake_catalog,
    keyring,
    recorder,
    snapshot_store,
    snapshotter,
    stored_size,
)
from tests.support.vms import USUAL, holding, open_machines, shell, stock

MIB = 1 << 20
CASES = [(4, 0), (64, 0), (256, 0), (4, 1024)]  # MiB changed in memory, and written to the disk
NOISE = 1.5  # two pauses of a few milliseconds that differ by less than this factor count as equal


@dataclass
class Figures:
    pause: float  # ms
    full_save: float  # ms
    pages: float  # MiB in the layer of changed pages
    stored: float  # MiB uploaded for this snapshot, without its disk and what all snapshots share


async def prepare(machine, changed, written):
    if written:  # past the page cache, which would otherwise turn this into changed memory
        await shell(machine, f"dd if=/dev/zero of=big bs=256k count={written * 4} oflag=direct")
    fill = f"dd if=/dev/urandom of=/dev/shm/changed bs=64k count={changed * 16}"
    await shell(machine, f"mount -o remount,size=400M /dev/shm && {fill}")


async def save_in_full(machine, path):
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
            sys.exit(f"the full save failed: {progress}")
        await asyncio.sleep(0.05)
    path.unlink()
    return progress["total-time"]


async def measure(machines, snapshots, catalog, folder, case):
    async with holding(machines.restore(stock("base"), USUAL)) as machine:
        await prepare(machine, *case)
        snapshot = await recorder(machines, machine).capture(bytes, keep_running=True)
        full_save = await save_in_full(machine, folder / "full")
    await snapshots.upload(snapshot)
    snapshot.release()
    manifest = snapshot.manifest
    own = {part for part in manifest.parts().values() if not part.shared and part not in manifest.disk}
    stored = sum([await stored_size(catalog, part) for part in own])
    return Figures(snapshot.paused * 1000, full_save, manifest.memory[-1].size / MIB, stored / MIB)


async def run(folder, rounds):
    machines, catalog = await open_machines(folder / "machines"), fake_catalog()
    store = open_store(f"file://{folder}/store")
    snapshots = snapshot_store(snapshotter(machines).parts, store, catalog, keyring, cache_size=1024)
    print(f"{machines.platform}; {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}; medians of {rounds}")
    samples = {case: [] for case in CASES}
    try:
        for _ in range(rounds):
            for case in CASES:
                samples[case].append(await measure(machines, snapshots, catalog, folder, case))
    finally:
        await machines.close()
        await store.close()
    return {case: median(taken) for case, taken in samples.items()}


def median(samples):
    return Figures(*map(statistics.median, zip(*(vars(sample).values() for sample in samples), strict=True)))


def report(results):
    print("changed MiB  on disk MiB  pause ms  full save ms  pages MiB  stored MiB")
    for (changed, written), got in results.items():
        times = f"{got.pause:9.1f} {got.full_save:13.0f}"
        print(f"{changed:11} {written:12} {times} {got.pages:10.1f} {got.stored:11.1f}")
    small, written = results[4, 0], results[4, 1024]
    growth = [(results[changed, 0].stored - small.stored) / (changed - 4) for changed in (64, 256)]
    targets = {
        f"the pause at 4 MiB is at most 0.1 of a full save: {small.pause / small.full_save:.3f}": (
            small.pause <= small.full_save / 10
        ),
        f"with 1 GiB on disk it is the same, within {NOISE} times: {written.pause / small.pause:.2f}": (
            written.pause <= NOISE * small.pause
        ),
        f"a MiB changed is a MiB stored, within a tenth: {growth[0]:.2f} and {growth[1]:.2f}": (
            all(0.9 <= ratio <= 1.1 for ratio in growth)
        ),
    }
    for target, met in targets.items():
        print("met   " if met else "MISSED", target)
    return all(targets.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory(prefix="sandfleet-fork-") as folder:
        return 0 if report(asyncio.run(run(Path(folder), rounds))) else 1


if __name__ == "__main__":
    sys.exit(main())

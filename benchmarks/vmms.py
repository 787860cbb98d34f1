"""What a snapshot of a 256M guest costs under Firecracker, beside QEMU on the same KVM.

    python -m benchmarks.vmms [--rounds N]
    python -m tests.testhost -e SANDFLEET_DEADLINE_SCALE=5 python -m benchmarks.vmms    # without KVM

Each measurement has a fresh guest. The VMMs take turns, so that both meet the same load. Stored bytes are
all that is uploaded for the snapshot, its disk included, but for what the snapshots of a template share.
"""

import argparse
import asyncio
import contextlib
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from sandfleet import HostError
from sandfleet_store.objects import open_store
from sandfleet_workers.vm.driver import Shape
from sandfleet_workers.vm.kvm import kvm_obstacle
from tests.support.snapshots import (
    captured,
    fake_catalog,
    keyring,
    snapshot_store,
    snapshotter,
    stored_size,
)
from tests.support.vms import holding, open_machines, shell, stock

SHAPE = Shape(1, 256, 4096)
VMMS = ("qemu", "firecracker")
IN_MEMORY = "dd if=/dev/urandom of=/dev/shm/changed bs=1M count={}"
ON_DISK = "dd if=/dev/urandom of=file bs=256k count=256 oflag=direct"
# By how the guest starts, the steps after each of which it is captured.
SERIES = [
    ("restore", {"4 MiB of memory": IN_MEMORY.format(4), "32 MiB of memory": IN_MEMORY.format(32)}),
    ("restore", {"64 MiB of disk": ON_DISK, "then a line more": "echo more > line"}),
    ("boot", {"4 MiB of memory, after a cold boot": IN_MEMORY.format(4)}),
]


async def measure(machines, snapshots, catalog, start, steps):
    """Yield each step's name, the pause in milliseconds, and the MiB that were newly stored."""
    async with holding(getattr(machines, start)(stock("base"), SHAPE)) as machine:
        known = set()
        for name, command in steps.items():
            await shell(machine, command)
            async with captured(machines, machine) as snapshot:
                await machine.pause()  # so that only one thing at a time needs a CPU
                await snapshots.upload(snapshot)
                await machine.resume()
            new = {part for part in snapshot.manifest.parts().values() if not part.shared} - known
            known |= new
            yield (
                name,
                snapshot.paused * 1000,
                sum([await stored_size(catalog, part) for part in new]) / (1 << 20),
            )


async def run(folder, rounds):
    samples, hosts = defaultdict(lambda: defaultdict(list)), {}
    async with contextlib.AsyncExitStack() as stack:
        store, catalog = open_store(f"file://{folder}/store"), fake_catalog()
        stack.push_async_callback(store.close)
        for vmm in VMMS:
            machines = await open_machines(folder / vmm, vmm, "kvm")
            stack.push_async_callback(machines.close)
            hosts[vmm] = (
                machines,
                snapshot_store(snapshotter(machines).parts, store, catalog, keyring, cache_size=512),
                catalog,
            )
            print(machines.platform)
        for _ in range(rounds):
            for series in SERIES:
                for vmm in VMMS:
                    async for name, *figures in measure(*hosts[vmm], *series):
                        samples[name][vmm].append(figures)
    return samples


def report(samples, rounds):
    print(f"{f'medians of {rounds}':36}{'pause, ms':>20}{'ratio':>7}{'(range)':>14}{'stored, MiB':>20}")
    print(f"{'written':36}{'QEMU':>8}{'Firecracker':>12}{'':21}{'QEMU':>8}{'Firecracker':>12}")
    for name, taken in samples.items():
        pauses, stored = zip(
            *(map(statistics.median, zip(*taken[vmm], strict=True)) for vmm in VMMS), strict=True
        )
        ratios = [theirs[0] / ours[0] for ours, theirs in zip(*(taken[vmm] for vmm in VMMS), strict=True)]
        spread = f"({min(ratios):.1f} to {max(ratios):.1f})"
        print(
            f"{name:36}{pauses[0]:8.0f}{pauses[1]:12.0f}{statistics.median(ratios):7.1f}{spread:>14}"
            f"{stored[0]:8.1f}{stored[1]:12.1f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    if reason := kvm_obstacle():
        sys.exit(f"This needs KVM, or the test host: {reason}")
    with tempfile.TemporaryDirectory(prefix="sandfleet-vmms-") as folder:
        try:
            report(asyncio.run(run(Path(folder), rounds)), rounds)
        except HostError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()

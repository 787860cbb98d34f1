"""Submit-to-result time of one job: from the warm pool, from a snapshot, and from a cold boot.

    python -m benchmarks.start [--rounds N] [--template NAME]

Each way has an embedded fleet of its own. They take turns, so that all three meet the same load.
"""

import argparse
import platform
import re
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from sandfleet._units import MIB
from sandfleet_cli.embedded.layout import ask
from sandfleet_workers.capacity import host_cpus, host_memory
from tests.support.cluster import Embedded, vms_in
from tests.support.processes import wait_until

COMMAND = "echo hi"
# By the `start` that their results must report.
WAYS = {"pool": {"pool_size": 1}, "restore": {"pool_size": 0}, "boot": {"snapshots": "false"}}


def worker_of(fleet):
    return ask(fleet.home, "/v1/workers")["workers"][0]


def settle(fleets):
    """Wait until the pool is full and all other VMs are gone, so that no timing pays for another's work."""

    def quiet():
        vms = {way: len(list(fleet.home.glob("worker/machines/vms/*"))) for way, fleet in fleets.items()}
        return vms == {"pool": 1, "restore": 0, "boot": 0} and worker_of(fleets["pool"])["warm"]

    wait_until(quiet, "the pool to fill", 300)
    time.sleep(0.2)  # for the servers to digest these questions


def time_job(client, template, way):
    began = time.perf_counter()
    result = client.run(COMMAND, template=template)
    seconds = time.perf_counter() - began
    if (result.stdout, result.start, result.attempts) != (b"hi\n", way, 1):
        sys.exit(f"expected one start from {way}, and got: {result!r}")
    return seconds * 1000


def private_memory(pid):
    """MiB that the VMM has for itself alone, and that its end would free.

    A lone clone's clean pages would count as private too, though they are the snapshot's page cache.
    """
    kib = re.findall(r"^(?:Anonymous|Swap): +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M)
    return sum(map(int, kib)) * 1024 / MIB


def measure(fleets, clients, template, rounds):
    for way in ("restore", "pool"):  # the first job makes the base snapshot
        clients[way].run(COMMAND, template=template)
    times, memory = {way: [] for way in WAYS}, []
    for _ in range(rounds):
        for way, client in clients.items():
            settle(fleets)
            if way == "pool":
                memory += map(private_memory, vms_in(fleets[way].home))
            times[way].append(time_job(client, template, way))
    return times, memory


def report(times, memory, worker, template):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"host  {model[1]}, {host_cpus()} CPUs, {host_memory() / 1024:.0f} GiB, Linux {platform.release()}")
    print(f"VMM   {worker['vmm']} {worker['vmm_version']}, accelerator {worker['accel']}")
    print(f"job   `{COMMAND}` in {template} at the default size, {len(times['boot'])} rounds\n")
    print(f"{'start':8}{'median ms':>11}{'min':>9}{'max':>9}{'times faster than boot':>25}")
    for way, each in times.items():
        median = statistics.median(each)
        ratio = statistics.median(times["boot"]) / median
        print(f"{way:8}{median:11.0f}{min(each):9.0f}{max(each):9.0f}{ratio:25.1f}")
    print(f"\nidle pooled VM: median {statistics.median(memory):.1f} MiB private, max {max(memory):.1f}")
    met = statistics.median(times["boot"]) >= 10 * statistics.median(times["pool"]) and max(memory) < 50
    print("met   " if met else "MISSED", "a pool hit is 10 times faster than a boot, and holds under 50 MiB")
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15, metavar="N")
    parser.add_argument("--template", default="code", metavar="NAME")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sandfleet-start-")))
        fleets = {way: stack.enter_context(Embedded(folder / way, **WAYS[way])) for way in WAYS}
        clients = {way: stack.enter_context(fleet.client()) for way, fleet in fleets.items()}
        times, memory = measure(fleets, clients, options.template, options.rounds)
        return 0 if report(times, memory, worker_of(fleets["pool"]), options.template) else 1


if __name__ == "__main__":
    sys.exit(main())

"""The rows that fill a host: with jobs, and with pooled VMs."""

import asyncio
import statistics
import time

from sandfleet_store.runtime.aio import background, for_each_concurrently
from sandfleet_store.runtime.settings import Settings
from sandfleet_workers.host.capacity import host_cpus
from sandfleet_workers.pool.vm_kind import VmKind
from sandfleet_workers.pool.warm_pool import WarmPool
from sandfleet_workers.vm.factory import MachineFactory
from tests.support import vms
from tests.support.cluster import processes_in
from tests.support.processes import scaled

from .bare import SHAPE
from .bench import JOB, check
from .meters import children_cpu_ms, cpu_ms, mib, private_mib
from .row import Figure, Row, timed


def rate(bench):
    """50 jobs a CPU on a new fleet, from submit to last result, against as many floors, 2 a CPU at once."""
    count, bare = bench.size(50, 3) * host_cpus(), bench.bare
    floors, turns = [], []
    for _ in range(bench.size(2, 1)):
        floors.append(
            timed(
                lambda: bench.run(for_each_concurrently(2 * host_cpus(), lambda _: bare.job(), range(count)))
            )
        )
        with bench.fleet() as fleet:
            turns.append(_flood(fleet, count))
    facts = {name: statistics.mean(turn[name] for turn in turns) for name in turns[0]}
    ours, lowest = 1000 / facts.pop("ms"), 1000 * count / statistics.mean(floors)
    return Row([Figure("sustained rate", ours, "the floor's", lowest, "jobs/s", at_least=0.75)], facts)


def _flood(fleet, count):
    """The costs of one job."""
    worker, server = fleet.pid("worker"), fleet.pid("server")

    def spent():
        return {
            "ms": time.perf_counter() * 1000,
            "worker_cpu_ms": cpu_ms(worker),
            "vmm_cpu_ms": children_cpu_ms(worker),
            "server_cpu_ms": cpu_ms(server),
        }

    before, results = spent(), list(fleet.client.map([JOB] * count, ordered=False))
    costs = {name: (value - before[name]) / count for name, value in spent().items()}
    for result in results:
        check(result)
    memory = statistics.mean(result.usage["peak_memory_bytes"] for result in results) / 2**20
    return costs | {"vmm_mib": memory, "worker_mib": mib(worker, "status", "VmHWM")}


def clones(bench):
    """The largest private memory among 100 jailed VMs in the worker's own pool, against a booted VM's."""
    count = bench.size(100, 3)
    with bench.folder() as folder:
        bench.lend_snapshot(folder)
        machines = MachineFactory(bench.driver, bench.kit, folder, deadline_scale=vms.DEADLINE_SCALE)
        sizes, booted = bench.run(_pooled(machines, VmKind(bench.bare.image, SHAPE), count, folder))
    figure = Figure(
        f"largest of {count} pooled VMs", max(sizes), "a booted VM", booted, "MiB", 35, absolute=True
    )
    return Row([figure], {"mean_mib": statistics.mean(sizes)})


async def _pooled(machines, kind, count, folder):
    memory = count * kind.shape.memory
    pool = WarmPool(machines, Settings(snapshots=True, pool_size=count, pool_memory=memory), memory)
    pool.keep({kind: count})
    async with background(pool.run()), asyncio.timeout(scaled(5 * count + 30)):
        while sum(pool.warm().values()) < count:
            await asyncio.sleep(0.1)
        sizes = [private_mib(pid) for pid in processes_in(folder)]
        if len(sizes) != count:
            raise RuntimeError(f"found {len(sizes)} VMMs for a pool of {count}")
        async with vms.holding(machines.boot(*kind)) as machine:
            await machine.prime()
            return sizes, private_mib(machine.pid)

"""The rows that time one job, or one command."""

import statistics
import subprocess
import sys
import time

from tests.support import vms
from tests.support.cluster import SANDFLEET, vms_in

from .bare import COMMAND, TEMPLATE, Floor
from .bench import exec_in
from .meters import cpu_ms, mib
from .row import Figure, Row, take_turns, timed


def floor(bench):
    """The snapshot restored by the bare driver, `true` run in it, and the VMM killed."""
    floors = [bench.run(bench.bare.floor()) for _ in range(bench.size(20, 2))]
    parts = map(statistics.median, zip(*floors, strict=True))
    facts = {f"{name}_ms": median for name, median in zip(Floor._fields, parts, strict=True)}
    return Row(facts={"total_ms": statistics.median(map(sum, floors)), **facts})


def restore(bench):
    """The floor until its agent has answered, against QEMU alone until it has loaded that snapshot."""
    ready, alone = take_turns(
        bench.size(20, 2), lambda: sum(bench.run(bench.bare.floor())[:2]), bench.bare.qemu_alone
    )
    return Row([Figure("restore to ready", ready, "QEMU alone", alone, "ms", at_most=2.5)])


def hit(bench):
    """`Client.run` with a VM waiting in the pool, against the floor and a fleet that boots each VM."""
    with bench.fleet(pool_size=1) as pooled, bench.fleet(snapshots="false") as booting:
        first, lowest = take_turns(bench.size(25, 2), pooled.hit, bench.floor)
        second, boot = take_turns(bench.size(5, 1), pooled.hit, lambda: booting.cold("boot"))
    return Row(
        [
            Figure("pool hit", first, "the floor", lowest, "ms", at_most=0.4),
            Figure("cold boot per job", boot, "pool hit", second, "ms", at_least=20),
        ]
    )


def hit_before(bench):
    """That pool hit, against one with the product of `--before`."""
    with bench.fleet(pool_size=1, before=True) as old, bench.fleet(pool_size=1) as new:
        now, before = take_turns(bench.size(40, 2), new.hit, old.hit)
        sizes = [mib(pid, "status", "RssAnon") for fleet in (new, old) for pid in vms_in(fleet.home)]
    return Row(
        [
            Figure("pool hit of `true`", now, "before", before, "ms", at_most=1),
            Figure("private memory of a `base` clone", sizes[0], "before", sizes[1], "MiB", at_most=1),
        ]
    )


def tail(bench):
    """200 jobs on default settings, one every two floors, whether or not the pool is ready."""
    [lowest] = take_turns(3, bench.floor)
    gap, times = max(2 * lowest / 1000, 0.25), []
    with bench.fleet() as fleet:
        for _ in range(bench.size(205, 10)):
            times.append(fleet.time_job())
            time.sleep(max(gap - times[-1] / 1000, 0))
    times = times[5:]  # the pool starts empty
    slow = statistics.quantiles(times, n=100, method="inclusive")[98]
    figure = Figure("99th percentile at light load", slow, "the median", statistics.median(times), "ms", 3)
    return Row([figure], {"slowest_ms": max(times), "gap_ms": gap * 1000})


def miss(bench):
    """`Client.run` on a fleet without a pool, against the floor."""
    with bench.fleet(pool_size=0) as fleet:
        missed, lowest = take_turns(bench.size(25, 2), lambda: fleet.cold("restore"), bench.floor)
    return Row([Figure("pool miss", missed, "the floor", lowest, "ms", at_most=1.4)])


def exec_(bench):
    """`Sandbox.exec("true")`, against the same command in a running VM of the bare driver."""
    machine = bench.run(bench.bare.machines.restore(bench.bare.image, vms.USUAL))

    async def directly():
        began = time.perf_counter()
        await vms.shell(machine, COMMAND)
        return (time.perf_counter() - began) * 1000

    try:
        with bench.fleet(pool_size=0) as fleet, fleet.client.sandbox(template=TEMPLATE) as box:
            fleet.settle()  # it stores the base snapshot for a freeze
            sides = lambda: timed(lambda: exec_in(box)), lambda: bench.run(directly())
            pids, rounds = {part: fleet.pid(part) for part in ("server", "worker")}, bench.size(200, 5)
            before = {part: cpu_ms(pid) for part, pid in pids.items()}
            ours, bare = take_turns(rounds, *sides)
            facts = {
                f"{part}_cpu_ms": (cpu_ms(pid) - before[part]) / (rounds + 1) for part, pid in pids.items()
            }
    finally:
        bench.run(machine.destroy())
    return Row([Figure("`sandbox.exec`", ours, "the bare driver", bare, "ms", at_most=1.4)], facts)


def cli(bench):
    """`sandfleet run -t base -- true` on a full pool, against `python -c 'import httpx'` plus a pool hit."""
    with bench.fleet(pool_size=1) as fleet:
        # An installation has its bytecode, whatever this shell says.
        env = fleet.embedded.env | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{fleet.home}/pyc"}

        def program(*argv):
            return lambda: timed(lambda: subprocess.run(argv, env=env, check=True, stderr=subprocess.DEVNULL))

        command = program(*SANDFLEET, "run", "-t", TEMPLATE, "--", COMMAND)
        python = program(sys.executable, "-c", "import httpx")
        ours, imports, pooled = take_turns(bench.size(12, 1), lambda: fleet.hit(command), python, fleet.hit)
    figure = Figure("`sandfleet run`", ours, "importing httpx and a hit", imports + pooled, "ms", at_most=2)
    return Row([figure], {"import_ms": imports, "hit_ms": pooled})

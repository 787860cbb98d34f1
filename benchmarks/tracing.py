"""The cost of tracing: two equal fleets take turns, and one of them exports every span to a collector.

    python -m benchmarks.tracing [--rounds N]

It gives each call's time, and the CPU time that the server and the worker spend on it, with the export.
"""

import argparse
import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from sandfleet_workers.vm.kvm import kvm_obstacle
from tests.support.cluster import SMALL, Cluster
from tests.support.otlp import Collector

from .stacks import timed
from .suite.meters import cpu_ms

EXPORT_EVERY = 1.0


class Side:
    def __init__(self, stack, folder, variables):
        cluster = stack.enter_context(Cluster(folder))
        cluster.env |= variables
        self._parts = cluster.add_server(), cluster.add_worker(accel="tcg" if kvm_obstacle() else "kvm")
        self._fleet = stack.enter_context(cluster.client())
        self._box = stack.enter_context(self._fleet.sandbox(idle_timeout=0, **SMALL))

    def job(self):
        assert self._fleet.run("true", **SMALL).exit_code == 0

    def command(self):
        assert self._box.exec("true").exit_code == 0

    def status(self):
        assert self._box.status().state == "running"

    def cpu(self):
        return sum(cpu_ms(part.pid) for part in self._parts)


def compare(name, call, sides, count):
    for side in sides:
        call(side)  # the first request of its kind makes each of our processes load code
    times, before = {side: [] for side in sides}, {side: side.cpu() for side in sides}
    for turn in range(count):
        for side in sides[:: 1 if turn % 2 else -1]:
            times[side].append(timed(call, side)[1] * 1000)
    time.sleep(2 * EXPORT_EVERY)
    for what, (on, off) in (
        ("median time", [statistics.median(times[side]) for side in sides]),
        ("CPU for each", [(side.cpu() - before[side]) / count for side in sides]),
    ):
        print(f"{name} ({count} runs), {what}: {on:.2f} ms traced, {off:.2f} ms not; ratio {on / off:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=40)
    rounds = parser.parse_args().rounds
    with ExitStack() as stack:
        folder, collector = (
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
            stack.enter_context(Collector()),
        )
        exporting = collector.env | {"OTEL_BSP_SCHEDULE_DELAY": f"{EXPORT_EVERY * 1000:.0f}"}
        sides = Side(stack, folder / "on", exporting), Side(stack, folder / "off", {})
        compare("a job", Side.job, sides, rounds)
        compare("a command in a sandbox", Side.command, sides, 5 * rounds)
        compare("a sandbox's status", Side.status, sides, 25 * rounds)
        collector.named("attempt", count=rounds + 1)
        collector.named("GET /v1/sandboxes/{sandbox_id}", count=25 * rounds + 1)
    print(f"load average over 5 minutes: {os.getloadavg()[1]:.1f}, on {os.cpu_count()} CPUs")


if __name__ == "__main__":
    main()

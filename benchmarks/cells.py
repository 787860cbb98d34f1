"""A warm `run_code` beside `exec`, and the first one in a pooled `data` sandbox beside a warm one.

    python -m benchmarks.cells [--rounds N]

Each round takes a primed VM from the pool, times its first cell, and then lets cells and commands take turns.
The pool is full and idle before each of the two, so that neither pays for a refill.
"""

import argparse
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from sandfleet_workers.vm.kvm import kvm_obstacle
from tests.support.cluster import Cluster
from tests.support.processes import wait_until

from .stacks import show, timed
from .suite.meters import cpu_ms

TURNS = 40  # in each round


def cell(box):
    result, seconds = timed(box.run_code, "1+1")
    assert result.text == "2", result
    return seconds


def command(box):
    result, seconds = timed(box.exec, "true")
    assert result.exit_code == 0, result
    return seconds


def settle(worker):
    def is_idle():
        with suppress(OSError):
            before = {pid: cpu_ms(pid) for pid in (worker.pid, *worker.vms())}
            time.sleep(2)
            after = {pid: cpu_ms(pid) for pid in (worker.pid, *worker.vms())}
            return before.keys() == after.keys() and sum(after.values()) - sum(before.values()) < 150

    wait_until(lambda: worker.cluster.worker_status(worker.name)["warm"] and is_idle(), "a quiet pool", 900)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    rounds, firsts, cells, commands = parser.parse_args().rounds, [], [], []
    with tempfile.TemporaryDirectory() as name, Cluster(Path(name), pool_size=1, priming=True) as cluster:
        cluster.add_server()
        worker = cluster.add_worker(memory="4G", accel="tcg" if kvm_obstacle() else "kvm")
        cluster.cli("template", "warm", "data", "1", check=True)
        with cluster.client() as fleet:
            with fleet.sandbox(template="data") as box:
                cell(box)  # the first request of its kind makes each of our processes load code
            for _ in range(rounds):
                settle(worker)
                with fleet.sandbox(template="data", idle_timeout=0) as box:
                    assert box.status().start == "pool", box.status()
                    settle(worker)
                    firsts.append(cell(box))
                    for _ in range(TURNS):
                        cells.append(cell(box))
                        commands.append(command(box))
    show('a warm run_code("1+1")', cells, 'exec("true")', commands, "3 or less")
    show("the first in a pooled sandbox", firsts, "a warm one", cells, "3 or less")
    print(f"load average over 5 minutes: {os.getloadavg()[1]:.1f}, on {os.cpu_count()} CPUs")


if __name__ == "__main__":
    main()

"""A create and a command through E2B's SDK, beside the same through ours.

    python -m benchmarks.e2b_front [--rounds N]

The two take turns. Both make the same sandbox, with the front's default network, from a full pool, and both
run the command in the login shell that E2B's SDK always asks for.
"""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

from e2b import Sandbox

from sandfleet_workers.vm.kvm import kvm_obstacle
from tests.support.cluster import Cluster
from tests.support.processes import wait_until

from .stacks import show, timed

COMMAND = "echo hello"


def through_e2b(server):
    box = Sandbox.create(**server)
    assert box.commands.run(COMMAND).stdout == "hello\n"
    return box.kill


def through_ours(fleet):
    box = fleet.sandbox(template="e2b", network={"packages": ["pypi", "npm", "apt"]}, idle_timeout=0)
    assert box.exec(["/bin/bash", "-l", "-c", COMMAND]).stdout == b"hello\n"
    return box.destroy


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=20)
    rounds, theirs, ours = parser.parse_args().rounds, [], []
    with tempfile.TemporaryDirectory() as name, Cluster(Path(name), e2b=True, pool_size=1) as cluster:
        url = cluster.add_server().url
        worker = cluster.add_worker(memory="4G", accel="tcg" if kvm_obstacle() else "kvm")
        cluster.cli("template", "warm", "e2b", "1", check=True)
        with cluster.client() as fleet:
            server = {"api_url": url, "sandbox_url": url, "api_key": cluster.token}
            sides = (ours, partial(through_ours, fleet)), (theirs, partial(through_e2b, server))
            for _ in range(rounds + 1):
                for times, side in sides:
                    wait_until(lambda: cluster.worker_status(worker.name)["warm"], "a full pool", 1800)
                    end, seconds = timed(side)
                    times.append(seconds)
                    end()
    show("through E2B's SDK", theirs[1:], "through ours", ours[1:], "1.5 or less")  # the first loads code
    print(f"load average over 5 minutes: {os.getloadavg()[1]:.1f}, on {os.cpu_count()} CPUs")


if __name__ == "__main__":
    main()

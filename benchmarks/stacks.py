"""A saved two-service stack beside `compose up` in a fresh VM, and `exec` in a service beside a plain one.

    python -m benchmarks.stacks [--rounds N]

The two sides of each ratio take turns, so that both meet the same load. There is no warm pool, so each job is
a restore. The fresh VM's time to load its image is left out.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

from sandfleet_workers.vm.kvm import kvm_obstacle
from tests.support.cluster import Cluster
from tests.support.containers import busybox_image, docker_archive
from tests.support.stacks import BUSYBOX, UNTIL_HEALTHY, import_busybox, output, succeeded, write_files

STACK = f"""
services:
  db:
    image: {BUSYBOX}
    command: httpd -f -h /etc
    healthcheck: {{test: "wget -qO- localhost/motd", {UNTIL_HEALTHY}}}
  app:
    image: {BUSYBOX}
    command: sleep 1000000
    depends_on: {{db: {{condition: service_healthy}}}}
"""
ASK, ANSWER = ["wget", "-qO-", "db/motd"], "from the image\n"
SIZE = {"cpus": 1, "memory": "1G"}
EXECS = 40  # in each round


def timed(work, *arguments, **options):
    start = time.perf_counter()
    return work(*arguments, **options), time.perf_counter() - start


def saved(fleet):
    result, seconds = timed(fleet.run, ASK, template="pair", service="app")
    assert result.stdout.decode() == ANSWER, result
    return seconds


def fresh(fleet, file, archive):
    box, starting = timed(fleet.sandbox, template="docker", **SIZE)
    with box:
        box.upload(file)
        box.upload(archive)
        output(box, ["docker", "load", "--input", archive.name])
        _, coming_up = timed(output, box, "docker compose up --detach --wait")
        answer, asking = timed(output, box, ASK, service="app")
    assert answer == ANSWER
    return starting + coming_up + asking


def execs(fleet):
    with fleet.sandbox(template="pair") as box:
        box.write("/usr/local/bin/busybox", box.read("/bin/busybox", service="app"), mode=0o755)
        return [
            [timed(output, box, ["busybox", "true"], service=service)[1] for service in (None, "app")]
            for _ in range(EXECS)
        ]


def show(name, values, baseline_name, baselines, target):
    value, baseline = statistics.median(values), statistics.median(baselines)
    ranges = [f"{min(each) * 1000:,.0f} to {max(each) * 1000:,.0f}" for each in (values, baselines)]
    print(f"{name}: {value * 1000:,.0f} ms ({ranges[0]})")
    print(f"{baseline_name}: {baseline * 1000:,.0f} ms ({ranges[1]})")
    print(f"    ratio {value / baseline:.2f}, target {target}; {len(values)} of each")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name, Cluster(folder := Path(name)) as cluster:
        cluster.add_server()
        cluster.add_worker(memory="4G", accel="tcg" if kvm_obstacle() else "kvm")
        file = write_files(folder / "pair", {"compose.yaml": STACK})
        image = busybox_image(folder / "image", files={"etc/motd": ANSWER})
        archive = docker_archive(image, BUSYBOX, folder / "image.tar")
        with cluster.client() as fleet:
            import_busybox(fleet, folder)
            succeeded(fleet.build_template("pair", compose=file, **SIZE))
            print(f"a worker's first job, which starts the stack: {saved(fleet):.1f} s")
            jobs, ups, pairs = [], [], []
            for _ in range(rounds):
                jobs.append(saved(fleet))
                ups.append(fresh(fleet, file, archive))
                pairs += execs(fleet)
    show("compose up in a fresh VM", ups, "a job in the saved stack", jobs, "20 or more")
    show(
        "exec in a service",
        [each[1] for each in pairs],
        "a plain one",
        [each[0] for each in pairs],
        "2 or less",
    )
    print(f"load average over 5 minutes: {os.getloadavg()[1]:.1f}, on {os.cpu_count()} CPUs")


if __name__ == "__main__":
    main()

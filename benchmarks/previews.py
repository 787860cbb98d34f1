"""A preview URL beside a forwarded port, to the same server in the same sandbox.

    python -m benchmarks.previews [--rounds 5] [--mib 32]

The two take turns, so that both meet the same load. The forward is `sandfleet sandbox forward`, in a process
of its own. Exits 1 if a preview carries less than 0.7 of what the forward does, in either direction.
"""

import argparse
import statistics
import sys
import time
from tempfile import TemporaryDirectory
from types import SimpleNamespace

from sandfleet_workers.vm.kvm import kvm_obstacle
from tests.support.cluster import Cluster, clean_environment
from tests.support.embedded import running
from tests.support.guest_app import BLOCK
from tests.support.visitors import start_app, visitor

MIB = 1 << 20
REQUESTS = 20  # in each round
LEAST = 0.7


def download(http, url, mib):
    with http.stream("GET", f"{url}/blocks?{mib * MIB // len(BLOCK)}") as answer:
        assert sum(map(len, answer.iter_raw())) == mib * MIB
    return mib


def upload(http, url, mib):
    http.put(url, content=bytes(mib * MIB)).raise_for_status()
    return mib


def small_requests(http, url, _):
    for _ in range(REQUESTS):
        http.get(url).raise_for_status()
    return REQUESTS


def rates(work, http, urls, rounds, mib):
    """The median for each URL."""
    samples = {url: [] for url in urls}
    for number in range(rounds):
        for url in reversed(urls) if number % 2 else urls:
            start = time.perf_counter()
            samples[url].append(work(http, url, mib) / (time.perf_counter() - start))
    return [statistics.median(each) for each in samples.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--mib", type=int, default=32)
    given = parser.parse_args()
    rows = {"download, MiB/s": download, "upload, MiB/s": upload, "small requests a second": small_requests}
    accel = "tcg" if kvm_obstacle() else "kvm"
    with TemporaryDirectory() as folder, Cluster(folder, accel=accel) as cluster:
        client = SimpleNamespace(env=clean_environment(url=cluster.add_server().url, token=cluster.token))
        cluster.add_worker()
        with (
            cluster.client() as fleet,
            fleet.sandbox(template="code", idle_timeout=0) as box,
            running(client, "sandbox", "forward", box.id, "0:8000") as forward,
            visitor() as http,
        ):
            start_app(box, 8000)
            urls = [box.url(8000), f"http://{forward.stdout.readline().split()[0].decode()}"]
            rates(download, http, urls, 1, 1)  # to warm the guest
            print(f"| with {accel} | preview | forward | ratio |\n|---|---|---|---|")
            ratios = {}
            for name, work in rows.items():
                preview, forwarded = rates(work, http, urls, given.rounds, given.mib)
                ratios[work] = preview / forwarded
                print(f"| {name} | {preview:.1f} | {forwarded:.1f} | {ratios[work]:.2f} |", flush=True)
    sys.exit(min(ratios[download], ratios[upload]) < LEAST)


if __name__ == "__main__":
    main()

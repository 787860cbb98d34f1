"""What usage costs when every job has a label of its own.

    python -m benchmarks.usage [--jobs 1000000]

Against a real server, Redis and S3. No job runs: each gets a meter, as its claim would open, and then its
last report goes through the ledger's script. Each has a `task` of its own, and one of 100 `customer`s.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from sandfleet import InvalidRequest
from sandfleet_store.ledger import scripts
from tests.support.cluster import Cluster
from tests.support.processes import wait_until
from tests.support.s3 import S3Server
from tests.support.usage import reading

from .listing import peak
from .suite.meters import cpu_ms

AT_ONCE = 1000


def usage_bytes(redis):
    return sum(redis.memory_usage(name, samples=0) or 0 for name in redis.keys("sf:usage_*"))


def report_jobs(redis, jobs):
    """Return the most that usage took in Redis meanwhile."""
    report, most = redis.script_load(scripts.build("usage/report")[0]), 0
    last = {"token": "t", "reading": reading(cpu_ms=1000).text, "last": True}
    for start in range(0, jobs, AT_ONCE):
        both, now = redis.pipeline(transaction=True), round(time.time() * 1000)
        for n in range(start, min(start + AT_ONCE, jobs)):
            work = json.dumps(
                ["base@1", {"task": f"{n * 2654435761 % 2**32:08x}", "customer": f"c{n % 100}"}]
            )
            both.hset(f"sf:meter:{n}:t", mapping={"tenant": "default", "work": work, "at": now})
            both.evalsha(report, 0, json.dumps({"id": str(n), **last}))
        both.execute()
        most = max(most, usage_bytes(redis))
    return most


def measure(folder, jobs):
    with S3Server(folder / "s3") as s3, Cluster(folder / "fleet", s3=s3, retention_every=1) as cluster:
        server = cluster.add_server()
        with cluster.redis.client() as redis:
            most = report_jobs(redis, jobs)
            wait_until(lambda: redis.llen("sf:usage_segments:default") <= 1, "the segments to be stored", 600)
            print(f"Redis: {usage_bytes(redis) / 2**20:.1f} MiB at the end, {most / 2**20:.1f} MiB at most")
        with cluster.client() as fleet:
            for by in ("day", "template", "label:customer", "label:task"):
                began, before = time.monotonic(), cpu_ms(server.pid)
                try:
                    found = fleet.usage(by=by)
                except InvalidRequest as error:
                    cpu = (cpu_ms(server.pid) - before) / 1000
                    print(f"by {by}: refused after {cpu:.2f} s of the server's CPU: {error}")
                    continue
                took, cpu = time.monotonic() - began, (cpu_ms(server.pid) - before) / 1000
                assert found.total.cpu_seconds == sum(row.cpu_seconds for row in found.rows) == jobs
                print(f"by {by}: {len(found.rows):,} rows in {took:.2f} s, {cpu:.2f} s of the server's CPU")
        print(f"server: {peak(server):.0f} MiB at most")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=1_000_000)
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), parser.parse_args().jobs)

"""What a backup of a large ledger takes, and how long it holds up the fleet's own writes.

    python -m benchmarks.backup [--jobs 100000] [--chunks 1000000]

The ledger has that many queued jobs, and an index of that many made-up chunks, which is its largest key.
A thread submits and cancels jobs and changes that index, first alone and then during `sandfleet backup`.
"""

import argparse
import asyncio
import json
import secrets
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sandfleet.models.fleet import TenantRules
from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger import Ledger
from sandfleet_store.ledger.jobs.submission import Submission, SubmitSettings
from tests.support.backups import database
from tests.support.cluster import Cluster, sandfleet, variables
from tests.support.ledger import submit


async def fill(url, jobs, chunks):
    async with Ledger(url, timeout=60) as ledger:
        await ledger.tenants.put("default", TenantRules(max_queued=10 * jobs))
        for _ in range(jobs // 1000):
            some = [Submission(JobSpec(command=secrets.token_hex(40)), "base@1") for _ in range(1000)]
            await ledger.jobs.submit_all("default", some, SubmitSettings(0))
        for _ in range(chunks // 1000):
            pairs = (word for _ in range(1000) for word in (secrets.token_hex(10), secrets.token_hex(18)))
            await ledger.connection.call("HSET", "sf:chunks", *pairs)


async def write_until(url, is_over):
    """The milliseconds of each submit."""
    times = []
    async with Ledger(url, timeout=60) as ledger:
        while not is_over.is_set():
            began = time.monotonic()
            job = await submit(ledger)
            times.append(1000 * (time.monotonic() - began))
            await ledger.jobs.cancel("default", job)
            await ledger.connection.call("HSET", "sf:chunks", secrets.token_hex(10), "new")
    return times


def under_load(cluster, step):
    """The step's result, the times of the submits, and the longest that Redis spent on one command."""
    is_over = threading.Event()
    with ThreadPoolExecutor(1) as thread, cluster.redis.client() as redis:
        redis.config_set("slowlog-log-slower-than", 1000)
        redis.config_set("slowlog-max-len", 1_000_000)
        redis.slowlog_reset()
        writing = thread.submit(asyncio.run, write_until(cluster.redis.url, is_over))
        try:
            result = step()
        finally:
            is_over.set()
        longest = max((entry[2] for entry in redis.execute_command("SLOWLOG", "GET", -1)), default=0)
        return result, writing.result(), longest / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--chunks", type=int, default=1_000_000)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, retention_every=0.1) as cluster:

        def timed(command, **settings):
            began, env = time.monotonic(), cluster.env | variables(**settings)
            done = sandfleet(command, Path(folder, "backup"), "--json", env=env, check=True, timeout=3600)
            return time.monotonic() - began, json.loads(done.stdout)

        asyncio.run(fill(cluster.redis.url, asked.jobs, asked.chunks))
        with cluster.redis.client() as redis:
            memory = redis.info("memory")["used_memory"] >> 20
        _, *alone = under_load(cluster, lambda: time.sleep(15))
        (seconds, made), *during = under_load(cluster, lambda: timed("backup"))
        restoring, _ = timed("restore", redis_url=database(cluster.redis, 1))
    print(f"{memory} MiB: backup {seconds:.0f} s, {made['size'] >> 20} MiB; restore {restoring:.0f} s\n")
    print("| | submits | median | slowest | Redis's longest command |\n|---|---|---|---|---|")
    for name, (times, longest) in (("no backup", alone), ("during the backup", during)):
        middle = statistics.median(times)
        print(f"| {name} | {len(times):,} | {middle:.1f} ms | {max(times):.0f} ms | {longest:.0f} ms |")


if __name__ == "__main__":
    main()

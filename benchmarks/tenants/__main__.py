"""Time a quiet tenant's jobs on an idle fleet, and then beside a tenant that abuses it in every known way.

The run fails unless all the quiet jobs succeed, their 99th percentile stays within 3 times that of the idle
fleet, and the noisy tenant has met each limit.
"""

import argparse
import asyncio
import json
import math
import multiprocessing
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from benchmarks.suite.meters import cpu_ms, mib
from sandfleet.models.local.config import cache
from sandfleet_templates.kit import ensure_kit
from sandfleet_templates.stock import ensure_stock
from sandfleet_workers.vm.kvm import probe_kvm
from tests.support.cluster import SMALL, Cluster
from tests.support.s3 import S3Server

from . import noisy, work

_MOST_RATIO = 3
_PAUSE = 0.2  # between two quiet jobs, in which an idle worker refills its pool
_QUIET_JOB = {"command": "echo hello | tee out", "artifacts": ["out"], **SMALL}
_LONGEST_JOB = 60.0


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tenants", description=__doc__)
    parser.add_argument("--samples", type=int, default=200, help="the fewest quiet jobs on each side")
    parser.add_argument("--limit", type=float, default=900, help="the seconds that the noisy tenant gets")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the fleet is taken down
    accel = "kvm" if asyncio.run(probe_kvm(ensure_kit(cache()), cache())).usable else "tcg"
    ensure_stock(SMALL["template"], cache())
    folder = Path(tempfile.mkdtemp(prefix="sandfleet-tenants-"))
    print(f"Logs are in {folder}, which stays if the run fails.", file=sys.stderr)
    report = _run(folder, accel, options.samples, options.limit)
    print(json.dumps(report) if options.json else _describe(report))
    if report["problems"]:
        sys.exit(1)
    shutil.rmtree(folder)


def _run(folder, accel, samples, limit):
    started = time.monotonic()
    with ExitStack() as stack:
        s3 = stack.enter_context(S3Server(folder / "s3"))
        # The settings that tests change are the product's defaults again. An empty one is unset.
        usual = dict.fromkeys(("pool_size", "retry_backoff", "deadline_scale"), "")
        cluster = stack.enter_context(Cluster(folder, s3=s3, accel=accel, **usual))
        server, worker = cluster.add_server(), cluster.add_worker(**work.WORKER)
        quiet = stack.enter_context(cluster.client(token=cluster.add_tenant("quiet")))
        token = cluster.add_tenant("noisy", **work.RULES)
        target = work.Target(server.port, token, cluster.token, worker.home)
        with target.client() as client:
            work.Work(target, client).take_warm_shapes()
        s3.wait_until_warm()
        for _ in range(3):  # these make its base and its pool
            quiet.run(**_QUIET_JOB)
        parts = {"server": server.pid, "redis": cluster.redis.pid, "worker": worker.pid}
        idle = _time_jobs(quiet, parts, lambda count: count < samples)
        beside, rows = _beside_noise(quiet, parts, target, samples, limit)
        peak = mib(server.pid, "status", "VmHWM")
    ratio = beside["p99_ms"] / idle["p99_ms"]
    problems = [f"a quiet job {failure}" for side in (idle, beside) for failure in side["failures"]]
    problems += [f"the 99th percentile is {ratio:.2f} times the idle fleet's"] * (ratio > _MOST_RATIO)
    problems += [f"only {beside['jobs']} quiet jobs ran beside the noise"] * (beside["jobs"] < samples)
    problems += [f"{row['what']}: {row['saw']}" for row in rows if not row["right"]]
    return {
        "seconds": round(time.monotonic() - started),
        "accel": accel,
        "idle": idle,
        "beside": beside,
        "ratio": round(ratio, 2),
        "server_peak_mib": round(peak),
        "noisy": rows,
        "problems": problems,
    }


def _beside_noise(quiet, parts, target, samples, limit):
    context = multiprocessing.get_context("spawn")
    enough, (reports, report) = context.Event(), context.Pipe(duplex=False)
    process = context.Process(target=noisy.main, args=(target, limit, enough, report))
    process.start()
    report.close()

    def goes_on(count):
        if count >= samples:
            enough.set()
        return not reports.poll()

    try:
        reports.recv()  # it has begun
        return _time_jobs(quiet, parts | {"generator": process.pid}, goes_on), reports.recv()
    finally:
        process.kill()
        process.join()


def _time_jobs(client, parts, goes_on):
    """From submit until the result is there, one job at a time."""
    began, cpu = time.monotonic(), {name: cpu_ms(pid) for name, pid in parts.items()}
    times, starts, failures = [], Counter(), []
    while goes_on(len(times)):
        submitted = time.monotonic()
        result = client.submit(**_QUIET_JOB).wait(_LONGEST_JOB)
        times.append((round((time.monotonic() - submitted) * 1000), round(submitted - began), result.timings))
        starts[result.start] += 1
        if (result.state, result.attempts, result.stdout, len(result.artifacts)) != (
            "succeeded",
            1,
            b"hello\n",
            1,
        ):
            failures.append(f"was {result.state} at attempt {result.attempts}: {result.reason}")
        time.sleep(_PAUSE)
    seconds = time.monotonic() - began
    times.sort(key=lambda each: each[0])
    ranks = {"p50_ms": 0.5, "p90_ms": 0.9, "p99_ms": 0.99, "max_ms": 1}
    return {
        "jobs": len(times),
        **{name: times[math.ceil(rank * len(times)) - 1][0] for name, rank in ranks.items()},
        "starts": starts,
        "cpu_percent": {name: round((cpu_ms(pid) - cpu[name]) / seconds / 10) for name, pid in parts.items()},
        "slowest": [{"ms": ms, "at_second": at, "phases": phases} for ms, at, phases in times[:-6:-1]],
        "failures": failures,
    }


def _describe(report):
    def side(name, found):
        cpu = ", ".join(f"{part} {percent}%" for part, percent in found["cpu_percent"].items())
        starts = ", ".join(f"{count} {start}" for start, count in found["starts"].items())
        times = "{jobs:5} {p50_ms:7} {p90_ms:7} {p99_ms:7} {max_ms:7}".format_map(found)
        return f"  {name:18}{times}   {starts}; CPU: {cpu}"

    verdict = "Every quiet job succeeded, in time, and the noisy tenant met every limit."
    return "\n".join(
        [
            "{seconds} s, accelerator {accel}, the server's memory at most {server_peak_mib} MiB".format_map(
                report
            ),
            "The noisy tenant, under default limits but for the two quotas that say otherwise:",
            *(f"  {row['what']}: {row['saw']}" for row in report["noisy"]),
            "The quiet tenant:    jobs  p50 ms  p90 ms  p99 ms  max ms",
            side("on an idle fleet", report["idle"]),
            side("beside the noise", report["beside"]),
            f"The ratio of the 99th percentiles is {report['ratio']}, and may be {_MOST_RATIO}.",
            *([f"WRONG: {problem}" for problem in report["problems"]] or [verdict]),
        ]
    )


if __name__ == "__main__":
    main()

"""Run jobs and sandboxes while every part of the fleet is killed and stalled, and check all results.

The seed fixes the jobs and the faults with their order and length, but not what each fault finds running.
"""

import argparse
import json
import math
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sandfleet.models.local.config import cache
from sandfleet_templates.kit import ensure_kit
from sandfleet_templates.stock import ensure_stock
from tests.support.cluster import SMALL, Cluster
from tests.support.processes import scaled
from tests.support.redis import RedisServer
from tests.support.s3 import S3Server

from . import audit, chaos, network
from .compound import draw_work
from .sandboxes import IDLE_TIMEOUTS, Writer

_LEASE = 6.0
_JOBS_PER_ROUND = 250
_USERS = 12
_FAULTS_AT_ONCE = 2
_NO_PROGRESS = 300.0


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    options = parser.parse_args()
    if options.jobs < len(chaos.KINDS):
        parser.error(f"--jobs must be at least {len(chaos.KINDS)}, one for each kind of fault")
    if not network.is_private():
        _build_guest()
        network.start_again_in_private()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the fleet is taken down
    folder = Path(tempfile.mkdtemp(prefix="sandfleet-faults-"))
    print(f"Logs are in {folder}, which stays if the run fails.", file=sys.stderr)
    report = _run(folder, options.jobs, options.seed)
    print(json.dumps(report) if options.json else _describe(report))
    if report["problems"]:
        sys.exit(1)
    shutil.rmtree(folder)


def _build_guest():
    """The private network reaches no package mirror."""
    mirror = os.environ.get("SANDFLEET_MIRROR")
    ensure_kit(cache(), mirror=mirror)
    ensure_stock(SMALL["template"], cache(), mirror=mirror)


def _run(folder, jobs, seed):
    dice, started = random.Random(seed), time.monotonic()
    tasks = draw_work(dice, jobs)
    faults = chaos.plan(dice, math.ceil(jobs / _JOBS_PER_ROUND), scaled(_LEASE))
    network.open_loopback()
    mounted = network.mounted_namespaces()
    with ExitStack() as stack:
        island = stack.enter_context(network.Island())
        s3 = stack.enter_context(S3Server(folder / "s3", bind=network.SERVICES))
        if not s3.real:
            sys.exit("The run needs SeaweedFS, since moto's server keeps nothing when it is killed.")
        cluster = _start_fleet(stack, folder, s3, island)
        maker = chaos.Chaos(cluster, s3, island)
        with _writing(cluster, dice) as (writers, lost_files):
            results, problems = _work_through(cluster, tasks, faults, maker)
        problems += lost_files
        problems += [*audit.final_states(cluster, results), *audit.idle_fleet(cluster)]
        problems += audit.clean_exit(cluster)
    problems += audit.empty_network(island, mounted)
    faulted = [ended for result in results for ended in result.history if ended.outcome == "fault"]
    return {
        "jobs": jobs,
        "seed": seed,
        "seconds": round(time.monotonic() - started),
        "accel": cluster.env["SANDFLEET_ACCEL"],
        "work": Counter(type(task).__name__ for task in tasks),
        "states": Counter(result.state for result in results),
        "workers": dict(sorted(Counter(result.worker for result in results if result.attempts).items())),
        "faults": {kind: maker.made[kind] for kind in chaos.KINDS},
        "repeated_attempts": sum(result.attempts - 1 for result in results if result.attempts),
        "causes": dict(Counter(ended.reason[:90] for ended in faulted).most_common()),
        "sandboxes": len(writers),
        "acknowledged_files": sum(writer.acknowledged for writer in writers),
        "rescues": sum(len(writer.rescues) for writer in writers),
        "problems": problems,
    }


def _start_fleet(stack, folder, s3, island):
    redis = stack.enter_context(RedisServer(folder / "redis", bind=network.SERVICES))
    cluster = Cluster(
        folder, redis=redis, s3=s3, lease=scaled(_LEASE), slots=3, pool_size=1, quarantine_time=2
    )
    (folder / "tmp").mkdir()
    cluster.env["TMPDIR"] = str(folder / "tmp")
    stack.enter_context(cluster)
    cluster.add_server()
    cluster.add_server()
    cluster.add_worker()
    cluster.add_worker()
    cluster.add_worker("island", prefix=island.prefix, worker_listen=f"{network.ISLAND}:0")
    return cluster


@contextmanager
def _writing(cluster, dice):
    """Sandboxes write while the block runs. Yields them, and a list that has their problems afterwards."""
    over, problems = threading.Event(), []
    with cluster.client(patience=scaled(_NO_PROGRESS)) as client, ExitStack() as stack:
        threads = ThreadPoolExecutor(len(IDLE_TIMEOUTS))
        stack.callback(threads.shutdown, wait=False)
        stack.callback(over.set)
        writers = [Writer(client, idle, random.Random(dice.random())) for idle in IDLE_TIMEOUTS]
        writing = [threads.submit(writer.write_until, over) for writer in writers]
        yield writers, problems
        over.set()
        _wait_for_all_but(0, writing, "the sandboxes' last writes")
        problems += [f"a sandbox raised {each.exception()!r}" for each in writing if each.exception()]
        problems += [problem for writer in writers for problem in writer.finish()]


def _work_through(cluster, tasks, faults, maker):
    """Each fault gets its share of the jobs, so that on any host the last fault still meets some."""
    with ExitStack() as stack:
        clients = [stack.enter_context(cluster.client(n, patience=scaled(_NO_PROGRESS))) for n in range(2)]
        users, makers = ThreadPoolExecutor(_USERS), ThreadPoolExecutor(_FAULTS_AT_ONCE)
        stack.callback(makers.shutdown, cancel_futures=True)
        stack.callback(users.shutdown, wait=False, cancel_futures=True)
        # These give each worker its base snapshot, so that the first faults meet guests and not only boots.
        runs, made = [users.submit(task.run, clients[0]) for task in tasks[: len(cluster.workers)]], []
        _wait_for_all_but(0, runs, "the first jobs")
        for number, fault in enumerate(faults, 1):
            _wait_for_all_but(_FAULTS_AT_ONCE - 1, made, "a fault to heal")
            for healed in filter(Future.done, made):
                healed.result()
            _wait_for_all_but(_USERS // 2, runs, "a job to end")
            share = range(len(runs), len(tasks) * number // len(faults))
            runs += [users.submit(tasks[n].run, clients[n % 2]) for n in share]
            time.sleep(fault.delay)
            print(f"{sum(run.done() for run in runs):5} of {len(tasks)} done; {fault.kind}", file=sys.stderr)
            made.append(makers.submit(maker.make, fault))
        _wait_for_all_but(0, made, "a fault to heal")
        _wait_for_all_but(0, runs, "a job to end")
    for fault in made:
        fault.result()
    ended = [run.result() for run in runs if not run.exception()]
    raised = [f"the SDK raised {run.exception()!r}" for run in runs if run.exception()]
    problems = [*raised, *(each for _, wrong in ended for each in wrong)]
    return [result for results, _ in ended for result in results], problems


def _wait_for_all_but(most, futures, what):
    while len(pending := [future for future in futures if not future.done()]) > most:
        if not wait(pending, scaled(_NO_PROGRESS), "FIRST_COMPLETED").done:
            raise TimeoutError(f"Waited {scaled(_NO_PROGRESS):g} s in vain for {what}.")


def _describe(report):
    def table(counts):
        return [f"  {count:5}  {name}" for name, count in counts.items()]

    verdict = [
        "Every job is in exactly one final state, with the right output, artifact, volume and score.",
        "Every file that a sandbox acknowledged is there.",
        "No process, namespace or file is left over.",
    ]
    return "\n".join(
        [
            "{jobs} jobs, seed {seed}, {seconds} s, accelerator {accel}".format_map(report),
            *table(report["work"]),
            "Final states (one single job in ten is meant to fail, and one stage in five to be skipped):",
            *table(report["states"]),
            "Ended on:",
            *table(report["workers"]),
            f"Faults made: {sum(report['faults'].values())}",
            *table(report["faults"]),
            f"Attempts repeated: {report['repeated_attempts']}",
            *table(report["causes"]),
            "{sandboxes} sandboxes wrote {acknowledged_files} files, over {rescues} rescues".format_map(
                report
            ),
            *([f"WRONG: {problem}" for problem in report["problems"]] or verdict),
        ]
    )


if __name__ == "__main__":
    main()

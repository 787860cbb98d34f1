"""What waiting for parents, graders, volumes and caches cost.

    python -m benchmarks.pipelines [--only handover grading fan-in volume caches]

`fan-in` plays the worker against a real Redis. The others run real VMs, and `volume` needs SeaweedFS.
`caches` installs from this host's package upstreams. Exits with 1 if a target is missed.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path

from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger import Ledger
from sandfleet_store.ledger.jobs.submission import Submission, SubmitSettings
from sandfleet_store.ledger.leases.attempts import Outcome
from tests.support.cluster import SMALL, Embedded
from tests.support.ledger import join, start
from tests.support.redis import RedisServer
from tests.support.s3 import S3Server

from .storage.fleet import fresh_fleet, succeeded, timed
from .storage.plan import MIB, Plan

ROUNDS = 15
MS = timedelta(milliseconds=1)
NPM = '{"name": "app", "dependencies": {"express": "4.21.2"}}'
PIP = "pip install --target deps --no-binary markupsafe flask==3.0.3 markupsafe==2.1.5 requests==2.32.3"


def handover(folder):
    """Both on the ledger's clock, up to a worker's claim."""
    plain, handed = [], []
    with Embedded(folder, pool_size=2) as embedded, embedded.client() as fleet:
        succeeded(fleet.run("true", **SMALL))
        for _ in range(ROUNDS):
            time.sleep(1)  # for the pool to refill
            parent = fleet.submit("sleep 1", **SMALL)
            child = succeeded(fleet.run("true", **SMALL, needs=[parent.id]))
            ended = parent.wait()
            plain.append((ended.started_at - ended.created_at) / MS)
            handed.append((child.started_at - ended.finished_at) / MS)
    after_parent, after_submit = statistics.median(handed), statistics.median(plain)
    yield (
        "a child's start after its parent's end; a job's after its submit",
        "ms",
        after_parent,
        after_submit,
        2,
    )


def grading(folder):
    """From the submit to the result. The plain jobs pass the same artifact from the first to the second."""
    solve = {"command": "echo 42 > answer", "artifacts": "answer", **SMALL}
    check = {"command": "sh check.sh", "files": {"check.sh": "grep 42 answer"}}
    with Embedded(folder, pool_size=2) as embedded, embedded.client() as fleet:

        def graded(sees):
            assert fleet.run(**solve, grade=check | {"sees": sees}).score == 1

        def plain():
            first = succeeded(fleet.run(**solve))
            succeeded(fleet.run(**check, **SMALL, inputs=f"job://{first.id}/answer"))

        def rested(run, *arguments):
            time.sleep(1.5)  # for the pool to refill
            return timed(run, *arguments)[0] * 1000

        graded("machine")  # the first freeze stores the base
        for sees, rounds, most in (("artifacts", ROUNDS, 1.2), ("machine", 5, None), ("files", 5, None)):
            pairs = [(rested(graded, sees), rested(plain)) for _ in range(rounds)]
            one, two = map(statistics.median, zip(*pairs, strict=True))
            yield f"a job whose grader sees its {sees}; two plain jobs", "ms", one, two, most


async def _fan_in(redis, parents):
    """Redis's own microseconds for each parent: to link it to the child, and to end it."""
    ledger, settings, micros = Ledger(redis.url, timeout=60), SubmitSettings(), 0
    with redis.client() as client:

        def in_scripts():
            stats = client.info("commandstats")
            return sum(stats.get(f"cmdstat_{name}", {}).get("usec", 0) for name in ("eval", "evalsha"))

        client.flushall()
        await ledger.open()
        lease = await join(ledger, "w")
        jobs = [Submission(JobSpec(command="true"), "base@1") for _ in range(parents)]
        ids = [each.id for each in await ledger.jobs.submit_all("default", jobs, settings)]
        micros -= in_scripts()
        await ledger.waiting.absent("default", ids)
        child = await ledger.jobs.enter(
            "default", Submission(JobSpec(command="true", needs=ids), "base@1"), settings
        )
        micros += in_scripts()
        for job in ids:
            token = await start(ledger, job, "w", lease)
            micros -= in_scripts()
            await ledger.attempts.commit(job, token, Outcome("succeeded", exit_code=0))
            micros += in_scripts()
        await start(ledger, child.id, "w", lease)
    await ledger.close()
    return micros / parents


def fan_in(folder):
    with RedisServer(folder, appendonly=False) as redis:
        few = statistics.median(asyncio.run(_fan_in(redis, 100)) for _ in range(9))
        answers, done = [], threading.Event()

        def ping():
            with redis.client() as client:
                while not done.wait(0.005):
                    answers.append(timed(client.ping)[0] * 1000)

        (pinging := threading.Thread(target=ping)).start()
        try:
            many = asyncio.run(_fan_in(redis, 10_000))
        finally:
            done.set()
            pinging.join()
    yield "Redis's time for each of 10,000 parents; of 100", "µs", many, few, 1.1
    yield (
        "the slowest answer to a ping meanwhile; the median",
        "ms",
        max(answers),
        statistics.median(answers),
        None,
    )


def volume(folder):
    """1,024 random files of 1 MiB, and one random file of 1 GiB."""
    shapes = {
        "1,024 files": ("for i in $(seq 1024); do head -c 1m /dev/urandom > $i; done", "512", 0),
        "one file": ("head -c 1024m /dev/urandom > all", "all", 512),
    }
    plan, size = Plan([], 1, "", str(folder), None, 3), 1024 * MIB
    with S3Server(folder / "s3") as s3:
        if not s3.real:
            sys.exit("This needs SeaweedFS. Run infra/test once.")
        s3.wait_until_warm()
        with fresh_fleet(plan, s3, "volume") as fleet:

            def run(command, name):
                volumes = [{"name": name, "path": "/data"}]
                return succeeded(
                    fleet.client.run(command, template="base", cwd="/data", volumes=volumes, timeout="1h")
                )

            fleet.only_worker()
            for number, (fill, _, _) in enumerate(shapes.values()):
                run(fill, f"v{number}")
            for number, (shape, (_, file, skip)) in enumerate(shapes.items()):
                fleet.only_worker(link=(link := fleet.link()))
                succeeded(fleet.client.run("true", template="base"))
                fleet.settle()
                before = link.replies.bytes
                run(f"dd if={file} bs=1M skip={skip} count=1 | md5sum", f"v{number}")
                yield (
                    f"{shape}: fetched by a cold worker to read 1 MiB; the volume",
                    "MB",
                    (link.replies.bytes - before) / 1e6,
                    size / 1e6,
                    0.05,
                )
                before = link.requests.bytes
                saved = run(
                    f"dd if=/dev/urandom of={file} bs=1000000 seek={skip} count=1 conv=notrunc", f"v{number}"
                )
                yield (
                    f"{shape}: uploaded to save a change; the change",
                    "MB",
                    (link.requests.bytes - before) / 1e6,
                    1,
                    5,
                )
                yield (
                    f"{shape}: that save; the command",
                    "s",
                    saved.timings["volumes"] / 1000,
                    saved.timings["run"] / 1000,
                    None,
                )


def caches(folder):
    """Whole jobs, with mounting and saving. The worker's package cache is warm on both sides."""
    with Embedded(folder) as embedded, embedded.client() as fleet:
        lock = "npm install --package-lock-only >&2 && cat package-lock.json"
        common = {"memory": "1G", "timeout": "30m", "network": {"packages": ["npm", "pypi"]}}
        files = {"package.json": NPM}
        files["package-lock.json"] = succeeded(fleet.run(lock, files=files, **common)).stdout
        for name, command, path in (
            ("npm", "npm ci --prefer-offline --no-audit", "~/.npm"),
            ("pip", PIP, "~/.cache/pip"),
        ):

            def run(*volumes, command=command):
                seconds, result = timed(fleet.run, command, files=files, volumes=list(volumes), **common)
                succeeded(result)
                return seconds

            run(cache := {"name": name, "path": path, "mode": "cache"})
            cached, plain = map(statistics.median, zip(*[(run(cache), run()) for _ in range(2)], strict=True))
            yield f"`{' '.join(command.split()[:2])}` with a cache; without", "s", cached, plain, 0.9


CASES = {"handover": handover, "grading": grading, "fan-in": fan_in, "volume": volume, "caches": caches}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    missed = False
    print("| figure | measured | against | ratio | target |\n|---|---|---|---|---|")
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory(prefix="sf-pipelines-") as folder:
            for what, unit, value, against, most in CASES[name](Path(folder)):
                is_missed = bool(most and value / against > most)
                target = f"at most {most:g}{', MISSED' * is_missed}" if most else ""
                figures = f"{value:.4g} {unit} | {against:.4g} {unit} | {value / against:.3g}"
                print(f"| {what} | {figures} | {target} |", flush=True)
                missed |= is_missed
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

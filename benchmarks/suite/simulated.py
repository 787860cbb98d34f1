"""A process that stands for a host, with no VM in it: `python -m benchmarks.suite.simulated ROLE NAME`.

A `host` has the worker's own Celery consumer, and writes to the ledger all that a worker writes for a job
that succeeds at once. `celery` is the baseline: a plain worker of the same settings, whose task does nothing.
"""

import asyncio
import secrets
import sys

import redis
from celery.app.trace import setup_worker_optimizations

from sandfleet_store.backends import open_backends
from sandfleet_store.histograms import observe
from sandfleet_store.ledger.accounts.amounts import Amounts, JobUsage
from sandfleet_store.ledger.leases.attempts import AttemptReport, Outcome
from sandfleet_store.ledger.scheduling.view import ResourceVector
from sandfleet_store.runtime import celery_tasks
from sandfleet_store.runtime.aio import background
from sandfleet_store.runtime.settings import Settings
from sandfleet_workers.consumer import QueueConsumer
from sandfleet_workers.vm.process.usage import VmUsage
from tests.support.ledger import join

NOTHING, MARK = "nothing", "mark"  # the second pushes to the Redis list of its name
SLOTS = 64

_PHASES = dict.fromkeys(("queued", "template", "start", "inputs", "run", "store"), 0.0123)
_COUNTS = {"starts|pool": 1, **observe("wait", 50, 0.0)}
for _phase, _seconds in _PHASES.items():
    _COUNTS |= observe("phase", _phase, _seconds)
_RESULT = {
    "vmm": "qemu",
    "accel": "kvm",
    "start": "pool",
    "usage": vars(VmUsage()),
    "network": None,
    "stdout": "",
    "stderr": "",
    "stdout_size": 0,
    "stderr_size": 0,
    "truncated": False,
    "artifacts": [],
    "skipped_artifacts": [],
    "timings": _PHASES,
}


def room(slots):
    return ResourceVector(slots, slots, slots * 512, slots * 4096)


async def run_job(ledger, lease, job, attempt):
    token = secrets.token_hex(8)
    if claim := await ledger.attempts.claim(job, attempt, lease, token):
        await ledger.meters.report(job, token, JobUsage(Amounts(cpu_ms=10)), last=True)
        await ledger.attempts.commit(
            job, token, Outcome("succeeded", exit_code=0), AttemptReport(_RESULT, 0, _COUNTS)
        )
        removed = {"event": "vm.removed", "subject": job, "attempt": attempt, "clean": True}
        await ledger.audit.note_all(claim.tenant, [removed | {"vmm": "qemu", "accel": "kvm"}])


async def _host(name):
    async with open_backends(Settings()) as fleet, asyncio.TaskGroup() as jobs:
        lease = await join(fleet.ledger, name, capacity=room(SLOTS))
        consumer = QueueConsumer(fleet, name)
        consumer.on_consuming = lambda: print("ready", file=sys.stderr, flush=True)

        def deliver(*attempts):
            for attempt in attempts:
                jobs.create_task(run_job(fleet.ledger, lease, *attempt))

        async with background(consumer.run({celery_tasks.ATTEMPT: deliver})):
            while await fleet.ledger.workers.renew(name, lease):
                await asyncio.sleep(1)


def _celery(name):
    url = Settings().need("redis_url")
    app = celery_tasks.celery_app(url)

    @app.task(name=NOTHING)
    def nothing(job, attempt):
        pass

    @app.task(name=MARK)
    def mark():
        redis.Redis.from_url(url).rpush(MARK, name)

    setup_worker_optimizations(app)
    quiet = dict.fromkeys(("without_heartbeat", "without_mingle", "without_gossip"), True)
    print("ready", file=sys.stderr, flush=True)
    app.WorkController(queues=[name], pool_cls="threads", concurrency=1, **quiet).start()


if __name__ == "__main__":
    role, name = sys.argv[1:]
    _celery(name) if role == "celery" else asyncio.run(_host(name))

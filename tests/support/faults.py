"""For tests that share a cluster, and break it."""

import os
import signal
from contextlib import contextmanager, suppress

from tests.support.cluster import SMALL, wait_for_output
from tests.support.processes import scaled, wait_until

LEASE = scaled(6)
PATIENCE = scaled(300)
# Hangs in its first attempt, for a fault to hit. Later ones end at once.
FIRST_ATTEMPT_HANGS = """
echo "started $SANDFLEET_ATTEMPT"
[ "$SANDFLEET_ATTEMPT" != 1 ] || sleep 600
echo "$SANDFLEET_ATTEMPT" > artifact
"""
# Ends once its VM has been paused for a while: only then does its clock leap ahead of its uptime.
UNTIL_PAUSED = """
boot() { read -r up idle < /proc/uptime; at=$(($(date +%s) - ${up%.*})); }
boot; first=$at
echo started
until [ $((at - first)) -ge 3 ] && boot && [ $((at - first)) -ge 3 ]; do sleep 0.2; boot; done
echo continued
"""


def running(client, command, **fields):
    """Submit a job, and return it once it has printed `started`."""
    job = client.submit(command, **SMALL, **fields)
    wait_for_output(job, b"started", 300)
    return job


def outcomes(result):
    return [(ended.worker, ended.outcome) for ended in result.history]


def output_of(job, attempt):
    return b"".join(chunk.data for chunk in job.logs(attempt=attempt))


def logged(part, event, **fields):
    """The part's log events that begin like `event`, and have these fields."""
    return [
        each for each in part.events() if each["event"].startswith(event) and fields.items() <= each.items()
    ]


def starts(cluster, job):
    """How often any worker began the job, whatever the ledger counts."""
    return sum(len(logged(worker, "attempt started", job=job.id)) for worker in cluster.workers)


def wait_for_state(cluster, worker, state):
    wait_until(
        lambda: cluster.worker_status(worker.name)["state"] == state, f"{worker.name} to be {state}", 120
    )


def drain(cluster, worker):
    cluster.call("POST", f"/v1/workers/{worker.name}/drain")


def undrain(cluster, worker):
    cluster.call("DELETE", f"/v1/workers/{worker.name}/drain")


def signal_vms(worker, number):
    for pid in worker.vms():
        with suppress(ProcessLookupError):
            os.kill(pid, number)


@contextmanager
def stalled(part):
    os.kill(part.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(part.pid, signal.SIGCONT)


@contextmanager
def restored(cluster):
    """Yield a client of a cluster that is whole and idle, whatever the test before did to it."""
    for part in (cluster.redis, *cluster.servers, *cluster.workers):
        part.start()
    with cluster.client(patience=PATIENCE) as client:
        for status in client.jobs():
            if not status.done:
                client.job(status.id).cancel()
                client.job(status.id).wait(PATIENCE)
        for worker in cluster.workers:
            wait_until(lambda w=worker: cluster.worker_status(w.name)["state"] != "offline", worker.name, 120)
            undrain(cluster, worker)
            wait_for_state(cluster, worker, "ready")
        yield client


def add_warm_worker(cluster, **settings):
    """Add a worker that has the base snapshot of `SMALL`, and shares it with those that come later."""
    worker = cluster.add_worker(**settings)
    with cluster.client() as client:
        assert client.run("true", **SMALL).state == "succeeded"
    worker.stop()
    return worker.start()

"""For tests that play server and worker against the ledger themselves."""

import secrets

from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger.jobs.submission import Submission, SubmitSettings
from sandfleet_store.ledger.leases.workers import WorkerRegistration
from sandfleet_store.ledger.scheduling.backlog import Choice
from sandfleet_store.ledger.scheduling.view import ResourceVector

# Nothing that lasts this long runs out during a test. To end it, a test moves its start into the past.
HOUR = 3600.0
NO_OUTAGE = 1e10  # as the `gap` of `expire`
ROOM = ResourceVector(slots=3, cpus=4, memory=4096, disk=65536)


def offer(name, **changes):
    fields = {
        "home": f"home of {name}",
        "process": "first",
        "capacity": ROOM,
        "vmm": "qemu",
        "vmm_version": "1",
        "accel": "tcg",
        "lease_time": HOUR,
        "quarantine_after": 0,
        "quarantine_time": HOUR,
    }
    return WorkerRegistration(name=name, **fields | changes)


async def join(ledger, name, **changes):
    """Register a worker that takes jobs, and return its lease."""
    lease = secrets.token_hex(8)
    assert await ledger.workers.register(offer(name, **changes), lease)
    assert await ledger.workers.renew(name, lease)
    return lease


async def submit(ledger, tenant="default", *, backoff=0.0, **fields):
    submission = Submission(JobSpec(command="true", **fields), "base@1")
    return (await ledger.jobs.enter(tenant, submission, SubmitSettings(backoff))).id


async def start(ledger, job, worker, lease):
    """Assign and claim the job's next attempt, and return its token."""
    await ledger.backlog.end_backoff()
    [assignment] = await ledger.backlog.assign([Choice(job, worker)], HOUR)
    token = secrets.token_hex(8)
    assert await ledger.attempts.claim(job, assignment.attempt, lease, token)
    return token


async def record(ledger, job):
    return (await ledger.jobs.read(None, [job]))[job]


def fall_silent(redis, worker):
    """Make it so that the worker last renewed its lease long ago."""
    if redis.hexists(f"sf:worker:{worker}", "lease"):
        redis.hset(f"sf:worker:{worker}", "seen", 0)
        redis.zadd("sf:leases", {worker: 0})


def let_time_pass(redis, seconds):
    """Move the times that leases and tethers depend on into the past."""
    by = round(seconds * 1000)
    for name in ("sf:leases", "sf:deadlines"):
        for member in redis.zrange(name, 0, -1):
            redis.zincrby(name, -by, member)
    for pattern, field in (
        ("worker:*", "seen"),
        ("job:*", "untethered"),
        ("pulse", "last"),
        ("pulse", "back"),
    ):
        for name in redis.keys(f"sf:{pattern}"):
            if redis.hexists(name, field):
                redis.hincrby(name, field, -by)
    gaps = redis.zpopmin("sf:gaps", 10_000)
    for began, ended in gaps:
        redis.zadd("sf:gaps", {int(began) - by: ended - by})

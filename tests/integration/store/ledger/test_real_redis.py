"""What only a real Redis shows: crashes, a full memory, replicas, access rules and Celery's keys."""

import os
import signal

import pytest

from sandfleet.errors import HostError, Unavailable
from sandfleet.models.spec.job import JobSpec
from sandfleet_store.backends import open_backends
from sandfleet_store.ledger import Ledger
from sandfleet_store.ledger.jobs.submission import Submission, SubmitSettings
from sandfleet_store.ledger.leases.attempts import Outcome
from sandfleet_store.ledger.scheduling.backlog import Choice
from sandfleet_store.runtime import celery_tasks
from sandfleet_store.runtime.retries import retry_while_unavailable
from sandfleet_store.runtime.settings import Settings
from tests.support.ledger import HOUR, join, start, submit
from tests.support.processes import wait_until
from tests.support.redis import RedisServer

EXIT_0 = Outcome("succeeded", exit_code=0)


@pytest.fixture
def server(tmp_path):
    """One for each test, since they change or kill it."""
    with RedisServer(tmp_path / "redis") as server:
        yield server


@pytest.fixture
async def lease(ledger):
    return await join(ledger, "host")


async def test_a_running_attempt_survives_a_crash_of_redis(ledger, server, lease):
    job = await submit(ledger)
    token = await start(ledger, job, "host", lease)
    server.kill()
    with pytest.raises(Unavailable, match="unreachable"):
        await ledger.attempts.commit(job, token, EXIT_0)
    server.start()
    assert await ledger.attempts.commit(job, token, EXIT_0)


async def test_a_redis_without_memory_refuses_new_jobs_and_keeps_the_others(ledger, redis, lease):
    job = await submit(ledger)
    token = await start(ledger, job, "host", lease)
    redis.config_set("maxmemory", 1)
    with pytest.raises(Unavailable, match="refuses to write"):
        await submit(ledger)
    await ledger.open()  # or no server could start and archive jobs
    redis.config_set("maxmemory", 0)
    assert await ledger.attempts.commit(job, token, EXIT_0)
    assert await ledger.backlog.counts() == {"submitted": 1, "jobs|succeeded": 1}


async def test_a_submit_can_wait_for_a_replica_and_its_repeat_makes_no_second_job(ledger, server, tmp_path):
    async def replicated(request):
        submission = Submission(JobSpec(command="true"), "base@1", request_id=request)
        return await ledger.jobs.enter("default", submission, SubmitSettings(replicas=1))

    with RedisServer(tmp_path / "replica", replica_of=server) as replica, replica.client() as copy:
        wait_until(lambda: copy.exists("sf:format"), "the replica to catch up")
        os.kill(replica.pid, signal.SIGSTOP)
        for _ in range(2):
            with pytest.raises(Unavailable, match="only 0 of 1 Redis replicas"):
                await replicated("request")
        os.kill(replica.pid, signal.SIGCONT)
        job = await retry_while_unavailable("the replica", lambda: replicated("request"))
        server.kill()
        assert copy.zrange("sf:jobs:default", 0, -1) == [job.encode()]


def fleet_settings(server, tmp_path, key="k" * 32):
    return Settings(redis_url=server.url, store_url=(tmp_path / "objects").as_uri(), fleet_key=key)


async def test_another_fleet_key_is_refused(server, tmp_path):
    async with open_backends(fleet_settings(server, tmp_path)):
        pass
    with pytest.raises(HostError, match="SANDFLEET_FLEET_KEY"):
        async with open_backends(fleet_settings(server, tmp_path, key="x" * 32)):
            pass


async def test_a_job_that_must_not_run_twice_starts_only_once_a_replica_has_its_claim(ledger, lease):
    repeatable, once = await submit(ledger), await submit(ledger, max_faults=0)
    await ledger.backlog.assign([Choice(repeatable, "host"), Choice(once, "host")], HOUR)
    assert await ledger.attempts.claim(repeatable, 1, lease, "token", replicas=1)
    with pytest.raises(Unavailable, match="only 0 of 1 Redis replicas"):
        await ledger.attempts.claim(once, 1, lease, "token", replicas=1)


async def test_a_full_redis_still_lets_go_of_records_and_audit_events(ledger, redis):
    job = await submit(ledger)
    await ledger.jobs.cancel("default", job)
    events = await ledger.audit.waiting("default")
    redis.config_set("maxmemory", 1)
    try:
        await ledger.jobs.forget([job])
        await ledger.audit.mark_sealed("default", 0, events, "0" * 64)
    finally:
        redis.config_set("maxmemory", 0)
    assert redis.exists(f"sf:job:{job}", "sf:audit:default") == 0


async def test_nothing_is_left_of_a_worker_that_is_long_gone(ledger, redis, server):
    lease, sender = await join(ledger, "gone"), celery_tasks.TaskSender(server.url)
    await sender.send(celery_tasks.PING, celery_tasks.WORKER_QUEUES + "gone")
    sender.close()
    await ledger.workers.resign("gone", lease)
    await ledger.uploads.collect(HOUR, keep_workers=0)
    assert redis.keys("*gone*") == []


async def test_a_user_who_may_not_publish_is_refused_at_start(redis, server):
    redis.execute_command("ACL", "SETUSER", "mute", "on", ">secret", "~*", "+@all")
    ledger = Ledger(server.url.replace("://", "://mute:secret@"))
    try:
        with pytest.raises(HostError, match=r"&sf:\*"):
            await ledger.open()
        redis.execute_command("ACL", "SETUSER", "mute", "&sf:*")
        await ledger.open()
    finally:
        await ledger.close()
        redis.acl_deluser("mute")

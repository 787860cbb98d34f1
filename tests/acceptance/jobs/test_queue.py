"""Order, delivery and restarts, on two workers of one slot each."""

import signal

import pytest

from sandfleet_store.ledger import Ledger
from sandfleet_store.ledger.scheduling.backlog import Choice
from sandfleet_store.runtime import celery_tasks
from tests.support.cluster import SMALL, Cluster
from tests.support.faults import (
    LEASE,
    PATIENCE,
    add_warm_worker,
    drain,
    outcomes,
    output_of,
    restored,
    running,
    stalled,
    starts,
    undrain,
    wait_for_state,
)

BLOCKER = "echo started; sleep 600"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("queue"), slots=1, lease=LEASE) as cluster:
        cluster.add_server()
        add_warm_worker(cluster)
        cluster.add_worker()
        yield cluster


@pytest.fixture
def client(cluster):
    with restored(cluster) as client:
        yield client


def test_one_point_of_priority_puts_a_job_next(cluster, client):
    drain(cluster, cluster.workers[1])
    blocker = running(client, BLOCKER)
    jobs = [client.submit("true", **SMALL, priority=priority) for priority in [50] * 5 + [51]]
    blocker.cancel()
    results = sorted((job.wait(PATIENCE) for job in jobs), key=lambda result: result.started_at)
    assert [result.id for result in results] == [job.id for job in (jobs[5], *jobs[:5])]


def test_short_jobs_do_not_wait_behind_a_long_one(client):
    long, *short = [client.submit(command, **SMALL) for command in (BLOCKER, "true", "true", "true")]
    assert [job.wait(PATIENCE).state for job in short] == ["succeeded"] * 3
    assert long.status().state == "running"


def test_a_failing_command_is_retried_and_each_attempt_keeps_its_log(client):
    command = 'echo "try $SANDFLEET_ATTEMPT"; [ "$SANDFLEET_ATTEMPT" = 3 ] || exit 7'
    enough, too_few = (client.submit(command, **SMALL, retries=retries) for retries in (5, 1))
    result = enough.wait(PATIENCE)
    assert (result.state, result.attempts, result.stdout) == ("succeeded", 3, b"try 3\n")
    assert [output_of(enough, attempt) for attempt in (1, 2)] == [b"try 1\n", b"try 2\n"]
    result = too_few.wait(PATIENCE)
    assert (result.state, result.exit_code, result.attempts) == ("failed", 7, 2)


def test_a_timeout_is_not_retried(client):
    result = client.run("sleep 600", **SMALL, timeout=0.5, retries=3)
    assert (result.state, result.attempts) == ("timed_out", 1)


@pytest.mark.parametrize("deliveries", [0, 2], ids=["dropped", "doubled"])
async def test_a_faulty_delivery_gives_one_run_and_one_result(cluster, client, deliveries):
    name = cluster.workers[0].name
    for worker in cluster.workers:
        drain(cluster, worker)
    job = client.submit("echo once", **SMALL)
    ledger, sender = Ledger(cluster.redis.url, timeout=60), celery_tasks.TaskSender(cluster.redis.url)

    async def deliver():
        await sender.send(celery_tasks.ATTEMPT, celery_tasks.WORKER_QUEUES + name, (job.id, 1))

    with stalled(cluster.servers[0]):  # the test makes this one assignment in its place
        await ledger.workers.drain(name, draining=False)
        assert await ledger.backlog.assign([Choice(job.id, name)], claim_within=1)
        for _ in range(deliveries):
            await deliver()
    result = job.wait(PATIENCE)
    await deliver()  # and one that comes after the end
    assert client.run("true", **SMALL).worker == name  # whose delivery was behind it in the queue
    sender.close()
    await ledger.close()
    assert (result.stdout, outcomes(result), starts(cluster, job)) == (b"once\n", [(name, "succeeded")], 1)


def test_a_drained_worker_finishes_its_job_and_takes_no_more(cluster, client):
    first, second = cluster.workers
    drain(cluster, second)
    job = running(client, "echo started; sleep 2")
    assert cluster.cli("drain", first.name).returncode == 0
    waiting = client.submit("true", **SMALL)
    assert outcomes(job.wait(PATIENCE)) == [(first.name, "succeeded")]
    assert waiting.status().state == "queued"
    undrain(cluster, second)
    assert waiting.wait(PATIENCE).worker == second.name


@pytest.mark.full
def test_sigterm_lets_a_job_of_three_leases_run_once_to_its_end(cluster, client):
    first, second = cluster.workers
    drain(cluster, second)
    job = running(client, f"echo started; sleep {3 * LEASE}; echo ended")
    undrain(cluster, second)
    first.signal(signal.SIGTERM)
    wait_for_state(cluster, first, "draining")
    with cluster.redis.client() as redis:
        # Celery sends again, after its visibility timeout, only what it has noted here.
        assert redis.keys("*unacked*") == []
    result = job.wait(PATIENCE)
    assert (result.stdout, outcomes(result)) == (b"started\nended\n", [(first.name, "succeeded")])
    assert (starts(cluster, job), first.wait(), first.vms()) == (1, 0, set())
    assert cluster.worker_status(first.name)["state"] == "offline"


@pytest.mark.full
@pytest.mark.parametrize("count", [12, 200])
def test_a_backlog_outlives_a_restart_of_a_worker_and_two_of_redis(cluster, client, count):
    jobs = [client.submit(f"echo {n}", **SMALL) for n in range(count)]
    jobs[0].wait(PATIENCE)
    for part in (cluster.redis, cluster.redis, cluster.workers[0]):
        part.kill()
        part.start()
    results = [job.wait(PATIENCE) for job in jobs]
    assert [(each.state, each.stdout) for each in results] == [
        ("succeeded", b"%d\n" % n) for n in range(count)
    ]
    blockers = [running(client, BLOCKER) for _ in cluster.workers]
    assert {job.status().worker for job in blockers} == {worker.name for worker in cluster.workers}

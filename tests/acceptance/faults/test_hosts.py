"""Workers and VMMs that die, hang or are cut off."""

import signal
import time
from datetime import datetime

import httpx
import pytest

from tests.support.cluster import SMALL, Cluster, wait_for_output
from tests.support.faults import (
    FIRST_ATTEMPT_HANGS,
    LEASE,
    PATIENCE,
    UNTIL_PAUSED,
    add_warm_worker,
    drain,
    logged,
    outcomes,
    output_of,
    restored,
    running,
    signal_vms,
    stalled,
    undrain,
    wait_for_state,
)
from tests.support.processes import free_port, scaled, wait_until
from tests.support.relay import Relay

PAUSED = "lease not renewed; VMs are paused"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its first worker reaches Redis through `cluster.link`."""
    with (
        Cluster(tmp_path_factory.mktemp("hosts"), slots=1, lease=LEASE, quarantine_time="1h") as cluster,
        Relay(cluster.redis.port) as cluster.link,
    ):
        cluster.add_server()
        add_warm_worker(
            cluster,
            redis_url=f"redis://127.0.0.1:{cluster.link.port}",
            worker_listen=f"127.0.0.1:{free_port()}",
        )
        cluster.add_worker()
        yield cluster


@pytest.fixture
def client(cluster):
    """Jobs go to `victim`, until the test undrains `spare`."""
    cluster.link.connect()
    with restored(cluster) as client:
        drain(cluster, cluster.workers[1])
        yield client


@pytest.fixture
def victim(cluster):
    return cluster.workers[0]


@pytest.fixture
def spare(cluster):
    return cluster.workers[1]


def health(worker):
    response = httpx.get(
        f"http://{worker.settings['worker_listen']}/healthz", timeout=PATIENCE, trust_env=False
    )
    return response.status_code, response.text.strip()


def files_of_attempts(worker):
    return [*worker.home.glob("worker/machines/vms/*"), *worker.home.glob("worker/spool/*")]


def test_a_killed_vmm_is_a_fault_and_each_attempt_keeps_its_log(cluster, client, victim, spare):
    job = running(client, FIRST_ATTEMPT_HANGS)
    undrain(cluster, spare)
    signal_vms(victim, signal.SIGKILL)
    result = job.wait(PATIENCE)
    assert outcomes(result) == [(victim.name, "fault"), (spare.name, "succeeded")]
    assert "killed by signal 9" in result.history[0].reason
    assert (output_of(job, 1), result.stdout) == (b"started 1\n", b"started 2\n")


@pytest.mark.parametrize("sees", ["artifacts", pytest.param("machine", marks=pytest.mark.full)])
def test_a_grader_that_meets_a_fault_runs_elsewhere_and_its_job_does_not(
    cluster, client, victim, spare, sees
):
    grade = {"command": f"{FIRST_ATTEMPT_HANGS}cat answer", "sees": sees}
    job = client.submit(
        "echo $SANDFLEET_ATTEMPT > answer", **SMALL, artifacts="answer", grade=grade, max_faults=0
    )
    wait_for_output(client.job(job.status().grade.id), b"started 1")
    undrain(cluster, spare)
    signal_vms(victim, signal.SIGKILL)
    result = job.wait(PATIENCE)
    assert (outcomes(result), result.score) == ([(victim.name, "succeeded")], 1)
    assert result.grade.stdout == b"started 2\n1\n"


def test_a_job_that_allows_no_faults_runs_at_most_once(client, victim):
    job = running(client, FIRST_ATTEMPT_HANGS, max_faults=0, retries=3)
    signal_vms(victim, signal.SIGKILL)
    result = job.wait(PATIENCE)
    assert (result.state, result.attempts, result.exit_code) == ("errored", 1, None)
    assert result.stdout == b"started 1\n"


@pytest.mark.full
def test_a_hung_vmm_is_a_fault_and_not_the_timeout_of_its_job(cluster, client, victim):
    victim.stop()
    victim.settings["deadline_scale"] = scaled(0.2)
    victim.start()
    try:
        job = running(client, FIRST_ATTEMPT_HANGS, timeout=scaled(10), max_faults=0)
        signal_vms(victim, signal.SIGSTOP)
        result = job.wait(PATIENCE)
        assert (result.state, "QEMU did not answer" in result.reason) == ("errored", True)
        wait_until(lambda: not victim.vms(), "the hung VMM to be killed")
    finally:
        victim.stop()
        del victim.settings["deadline_scale"]


def test_a_host_that_keeps_faulting_gets_no_jobs_until_it_is_let_back_in(cluster, client, victim, spare):
    for _ in range(3):
        job = running(client, FIRST_ATTEMPT_HANGS, max_faults=0)
        signal_vms(victim, signal.SIGKILL)
        job.wait(PATIENCE)
    status = cluster.worker_status(victim.name)
    assert (status["state"], "killed by signal 9" in status["last_fault"]) == ("quarantined", True)
    job = client.submit("true", **SMALL)
    undrain(cluster, spare)
    assert job.wait(PATIENCE).worker == spare.name
    drain(cluster, spare)
    undrain(cluster, victim)
    assert client.run("true", **SMALL).worker == victim.name


def test_a_restarted_worker_removes_its_leftovers_and_nobody_elses(cluster, client, victim, spare):
    job = running(client, FIRST_ATTEMPT_HANGS)
    undrain(cluster, spare)
    neighbour = running(client, "echo started; sleep 600")
    theirs = spare.vms(), files_of_attempts(spare)
    victim.kill()
    strays, files = victim.vms(), files_of_attempts(victim)
    assert strays
    assert files
    victim.start()
    assert not strays & victim.vms()
    assert not any(path.exists() for path in files)
    assert outcomes(job.wait(PATIENCE)) == [(victim.name, "fault"), (victim.name, "succeeded")]
    assert (spare.vms(), files_of_attempts(spare)) == theirs
    assert (neighbour.status().state, neighbour.status().attempts) == ("running", 1)


def test_sigquit_hands_a_running_job_over_at_once(cluster, client, victim, spare):
    job = running(client, FIRST_ATTEMPT_HANGS)
    undrain(cluster, spare)
    victim.signal(signal.SIGQUIT)
    result = job.wait(PATIENCE)
    assert outcomes(result) == [(victim.name, "fault"), (spare.name, "succeeded")]
    assert "was stopped" in result.history[0].reason
    assert (victim.wait(), victim.vms(), files_of_attempts(victim)) == (0, set(), [])


def test_a_worker_that_was_cut_off_continues_what_it_still_owns(cluster, client, victim):
    job = running(client, UNTIL_PAUSED)
    with stalled(cluster.servers[0]):  # so that nobody ends the lease
        cluster.link.cut()
        wait_until(lambda: health(victim) == (503, "cannot renew its lease"), "the worker to pause", 60)
        time.sleep(scaled(5))  # a pause that the guest can notice
        cluster.link.connect()
        wait_until(lambda: health(victim)[0] == 200, "the worker to renew", 60)
    result = job.wait(PATIENCE)
    assert (result.stdout, outcomes(result)) == (b"started\ncontinued\n", [(victim.name, "succeeded")])


def test_a_cut_off_worker_pauses_before_its_job_moves_and_then_destroys_it(
    cluster, client, victim, spare, tmp_path
):
    job = running(client, FIRST_ATTEMPT_HANGS, artifacts=["artifact"])
    undrain(cluster, spare)
    pauses = len(logged(victim, PAUSED))
    cluster.link.cut()
    result = job.wait(PATIENCE)
    assert outcomes(result) == [(victim.name, "fault"), (spare.name, "succeeded")]
    assert datetime.fromisoformat(logged(victim, PAUSED)[pauses]["timestamp"]) < result.started_at
    assert victim.vms()

    cluster.link.connect()
    wait_for_state(cluster, victim, "ready")
    assert (victim.vms(), files_of_attempts(victim)) == (set(), [])
    later = job.wait(PATIENCE)  # by now the worker has reported the rest of what its run used
    assert later.model_copy(update={"usage": result.usage}) == result
    assert [path.read_text() for path in job.download(tmp_path)] == ["2\n"]


def test_a_worker_is_healthy_only_while_it_consumes(cluster, client, victim):
    wait_until(lambda: health(victim) == (200, "ok"), "the worker to be healthy")
    with cluster.redis.client() as redis:
        redis.execute_command("ACL", "SETUSER", "default", "-brpop")  # only Celery needs it
        try:
            wait_until(lambda: health(victim) == (503, "not consuming its queue"), "the worker to notice", 60)
            wait_for_state(cluster, victim, "stalled")
            job = client.submit("true", **SMALL)
        finally:
            redis.execute_command("ACL", "SETUSER", "default", "+brpop")
    assert outcomes(job.wait(PATIENCE)) == [(victim.name, "succeeded")]
    wait_until(lambda: health(victim) == (200, "ok"), "the worker to be healthy again")

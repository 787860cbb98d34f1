"""Jobs that time out, are starved or drained, or lose their VMM, on a worker with one core."""

import os
import signal
from contextlib import contextmanager, suppress

import pytest

from tests.support.cluster import SMALL, Cluster, wait_for_output
from tests.support.internet import need_network
from tests.support.processes import scaled, wait_until
from tests.support.templates import built

SPINS = "echo started; while :; do :; done"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("interrupted"), quarantine_after=2) as cluster:
        cluster.add_server()
        one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
        cluster.add_worker("host", prefix=one_core, cpus=4, drain_suspends_all=True)
        yield cluster


@pytest.fixture
def fleet(cluster):
    wait_until(lambda: not cluster.workers[0].vms(), "earlier VMs to go")
    with cluster.client() as client:
        yield client


def test_a_timeout_kills_the_commands_own_group_and_keeps_what_it_detached(fleet):
    command = "setsid sleep 6001 & sleep 6002 & sleep 6003"
    parent = fleet.run(command, timeout=scaled(1.5), after="freeze", **SMALL)
    assert parent.state == "timed_out"
    with fleet.sandbox(from_=parent.snapshot) as box:
        assert box.exec("ps -o args | grep ^sleep").stdout == b"sleep 6001\n"


def test_a_short_secret_is_not_found_across_lines(fleet):
    fleet.set_secret("PIN", "123456")
    result = fleet.run("seq 9 | tee counted; echo $PIN", secrets=["PIN"], artifacts=["counted"], **SMALL)
    assert result.stdout == b"1\n2\n3\n4\n5\n6\n7\n8\n9\n***\n"
    assert [each.path for each in result.artifacts] == ["counted"]


@pytest.mark.full
def test_low_priority_work_beside_a_busy_neighbour_gets_the_cpu_time_of_its_timeout(fleet):
    with fleet.sandbox(priority="low", **SMALL) as box:
        neighbour = fleet.submit(SPINS, timeout="1h", **SMALL)
        try:
            wait_for_output(neighbour, b"started")
            low = fleet.submit(SPINS, priority="low", timeout=2, **SMALL)
            command, result = box.exec(SPINS, timeout=1), low.wait()
        finally:
            neighbour.cancel()
        (status,) = box.processes()
    assert (result.state, result.stdout, command.timed_out) == ("timed_out", b"started\n", True)
    assert result.usage["cpu_seconds"] > 1.2
    assert (status.finished_at - status.started_at).total_seconds() > 4


def end_the_vmm(cluster, job, *signals):
    wait_for_output(job, b"attempt 1")
    (vmm,) = cluster.workers[0].vms()
    for number in signals:
        with suppress(ProcessLookupError):
            os.kill(vmm, number)
    result = job.wait()
    wait_until(lambda: not cluster.workers[0].vms(), "its VM to go")
    return result


def test_a_vmm_that_crashes_fails_its_job_alone_and_one_that_is_killed_is_the_fleets_fault(cluster, fleet):
    command = "echo attempt $SANDFLEET_ATTEMPT; [ $SANDFLEET_ATTEMPT != 1 ] || sleep 6000"
    for _ in range(2):
        # As PID 1 of a jail it gets only the signals that it handles, and it crashes in handling SIGBUS.
        crashed = end_the_vmm(cluster, fleet.submit(command, **SMALL), signal.SIGSEGV, signal.SIGBUS)
        assert (crashed.state, crashed.attempts) == ("failed", 1)
        assert "the guest brought its VM down" in crashed.reason
        assert cluster.worker_status("host")["state"] == "ready"
    assert fleet.run("true", **SMALL).state == "succeeded"
    killed = end_the_vmm(cluster, fleet.submit(command, **SMALL), signal.SIGKILL)
    assert [each.outcome for each in killed.history] == ["fault", "succeeded"]


@contextmanager
def drained(cluster):
    cluster.cli("drain", "host", check=True)
    try:
        yield
    finally:
        cluster.cli("drain", "host", "--undo", check=True)


@pytest.mark.full
def test_a_command_that_fails_after_a_drain_cut_its_connection_is_not_blamed(cluster, fleet):
    need_network()
    request = r"printf 'GET /nothing HTTP/1.1\r\nHost: x\r\n\r\n'; sleep 6000"
    connected = f"mkfifo in; ({request}) > in & nc packages.sandfleet.internal 80 < in"
    command = f"[ $SANDFLEET_ATTEMPT = 2 ] && exit; {connected}; exit 3"
    job = fleet.submit(command, network={"packages": ["pypi"]}, **SMALL)
    wait_for_output(job, b"HTTP/1.1")
    with drained(cluster):
        wait_until(lambda: job.status().suspensions, "the job to be suspended", 120)
    first, second = job.wait().history
    assert (first.outcome, second.outcome) == ("fault", "succeeded")
    assert "exited with 3 after a suspension that cut its connections" in first.reason


def slow_to_copy(fleet, size, rate, **fields):
    """It is larger than the guest's cache for what is not yet written."""
    return fleet.submit("wc -c < data", files={"data": b"x" * size}, disk_rate=rate, **SMALL, **fields)


def test_a_drain_returns_a_job_that_is_copying_its_inputs_at_no_cost(cluster, fleet):
    job = slow_to_copy(fleet, 60 << 20, "1M", max_faults=0)
    wait_until(cluster.workers[0].vms, "its VM", 120)
    with drained(cluster):
        wait_until(lambda: job.status().history, "the job to be returned", 120)
        status = job.status()
        job.cancel()
    assert (status.state, status.history[0].reason) == ("queued", "its worker stopped first")


@pytest.mark.full
def test_a_guest_that_stalls_the_copy_of_its_inputs_ends_its_own_job_only(cluster, fleet):
    result = slow_to_copy(fleet, 100 << 20, "8K").wait()
    assert (result.state, result.attempts) == ("errored", 1)
    assert result.reason.startswith("the command never ran: the guest ")
    assert cluster.worker_status("host")["state"] == "ready"


@pytest.mark.full
def test_a_template_that_does_not_start_errors_its_job_at_once(cluster, fleet, tmp_path):
    built(cluster, "picky", tmp_path, "FROM base", "--start", '[ "$(nproc)" = 1 ]')
    result = fleet.run("true", **{**SMALL, "template": "picky", "cpus": 2})
    assert (result.state, result.attempts) == ("errored", 1)
    assert "the command never ran: the template picky did not start" in result.reason

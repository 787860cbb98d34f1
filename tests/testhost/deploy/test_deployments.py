"""The units and the Compose file, each with real KVM, Redis and S3. The tests of one share its fleet."""

import pytest

from tests.support.cluster import SMALL
from tests.support.s3 import find_tool
from tests.testhost.deploy.deployments import Compose, Systemd
from tests.testhost.deploy.host import deployment_host

pytestmark = [pytest.mark.full, pytest.mark.timeout(0)]  # each step has a deadline of its own

TICKING = {"command": ["sh", "-c", "while echo tick; do sleep 1; done"], "timeout": "2h", **SMALL}


@pytest.fixture(scope="module", params=[Systemd, Compose], ids=["systemd", "compose"])
def installed(request):
    with deployment_host(find_tool("weed") or pytest.skip("SeaweedFS is not installed")) as host:
        deployment = request.param(host)
        try:
            deployment.install()
            yield deployment
        finally:
            print(deployment.logs())


@pytest.fixture
def fleet(installed):
    installed.wait_until_ready()
    return installed


def status(fleet, job):
    return fleet.api("GET", f"/jobs/{job}")


def result(fleet, job):
    fleet.wait_for(lambda: status(fleet, job)["state"] not in ("queued", "running"), "the job to end")
    return status(fleet, job)


def start_ticking(fleet):
    job = fleet.api("POST", "/jobs", TICKING)["id"]
    fleet.wait_for(lambda: ticks(fleet, job), "the job's output")
    return job


def ticks(fleet, job):
    return fleet.text("GET", f"/jobs/{job}/logs?stream=stdout").count("tick")


def test_a_job_runs_on_kvm_in_the_whole_jail(fleet):
    spec = {"command": "echo $((6 * 7)); nslookup -type=A a.test > found", "artifacts": ["found"], **SMALL}
    job = fleet.api("POST", "/jobs", {**spec, "network": {"allow": ["a.test"]}})["id"]
    ended = result(fleet, job)
    assert (ended["state"], ended["stdout"]) == ("succeeded", "42\n"), ended
    assert "198.19." in fleet.text("GET", f"/jobs/{job}/artifacts/found")  # the gateway's answer
    for worker in fleet.workers():
        assert worker["accel"] == "kvm"
        assert set(worker["jail"]) == {"user", "mount", "pid", "ipc", "network", "seccomp", "cgroup"}


def test_a_stop_lets_a_job_go_on_and_a_restart_loses_nothing(fleet):
    job = start_ticking(fleet)
    fleet.begin_to_stop_workers()
    fleet.wait_for(lambda: {each["state"] for each in fleet.workers()} == {"draining"}, "the drain")
    before = ticks(fleet, job)
    fleet.wait_for(lambda: ticks(fleet, job) > before, "more output of the job")
    queued = fleet.api("POST", "/jobs", {"command": ["true"], **SMALL})["id"]
    fleet.api("POST", f"/jobs/{job}/cancel")
    assert fleet.exit_codes_of_workers() == {0}
    assert status(fleet, queued)["state"] == "queued"

    fleet.restart()
    fleet.wait_until_ready()
    assert (status(fleet, job)["state"], status(fleet, job)["attempts"]) == ("cancelled", 1)
    assert ticks(fleet, job) > before
    assert result(fleet, queued)["state"] == "succeeded"


def test_a_killed_worker_comes_back_without_its_vms_and_runs_its_job_again(fleet):
    job = start_ticking(fleet)
    vms = fleet.host.run("pgrep qemu").split()
    fleet.host.run(f"kill -KILL {' '.join(fleet.worker_pids())}")
    fleet.wait_for(lambda: status(fleet, job)["attempts"] == 2 and ticks(fleet, job), "the second attempt")
    assert not set(vms) & set(fleet.host.run("pgrep qemu").split())
    fleet.api("POST", f"/jobs/{job}/cancel")


def test_a_worker_may_copy_the_memory_of_a_running_guest(fleet):
    assert fleet.python_as_worker("/work/tracing_calls.py") == "refused:"

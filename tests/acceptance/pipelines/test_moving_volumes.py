"""A volume's unsaved changes go wherever their VM does."""

import pytest

from tests.support.cluster import SMALL, Cluster
from tests.support.faults import LEASE, PATIENCE, UNTIL_PAUSED, drain, restored, running

DATA = [{"name": "data", "path": "/data"}]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("volumes"), lease=LEASE, quarantine_after=0) as cluster:
        cluster.add_server()
        cluster.add_worker()
        cluster.add_worker()
        yield cluster


@pytest.fixture
def fleet(cluster):
    with restored(cluster) as client:
        assert client.run("rm -rf /data/*; echo stored > /data/a", **SMALL, volumes=DATA).state == "succeeded"
        yield client


def saved(fleet):
    return (
        fleet.run("cat /data/*", **SMALL, volumes=[DATA[0] | {"mode": "read_only"}]).stdout.decode().split()
    )


def worker_of(cluster, status):
    return next(worker for worker in cluster.workers if worker.name == status.worker)


@pytest.mark.full
def test_a_suspended_job_keeps_its_volume_and_saves_it_only_at_its_end(cluster, fleet):
    command = (
        f"echo before > /data/b; {UNTIL_PAUSED} echo 3 > /proc/sys/vm/drop_caches; cat /data/a > /data/c"
    )
    job = running(fleet, command, volumes=DATA, preemptible=True)
    waiting = fleet.submit("cat /data/*", **SMALL, volumes=DATA)
    first = worker_of(cluster, job.status())
    assert saved(fleet) == ["stored"]
    drain(cluster, first)
    result = job.wait(PATIENCE)
    assert (result.state, result.suspensions, result.worker != first.name) == ("succeeded", 1, True)
    assert waiting.wait(PATIENCE).stdout.split() == [b"stored", b"before", b"stored"]


@pytest.mark.full
def test_a_sandbox_whose_worker_is_killed_has_its_changes_and_saves_them_later(cluster, fleet):
    with fleet.sandbox(**SMALL, idle_timeout=0, volumes=DATA) as box:
        assert box.exec("echo synced > /data/b; sync").exit_code == 0
        (worker := worker_of(cluster, box.status())).kill()
        worker.start()
        assert box.resume().start == "boot"
        assert box.exec("cat /data/*; rm /data/a").stdout.split() == [b"stored", b"synced"]
        assert saved(fleet) == ["stored"]
    assert saved(fleet) == ["synced"]

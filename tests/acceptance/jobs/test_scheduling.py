"""Shares, quotas, warm pools and cores, on two real workers."""

import os
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest

from tests.support.cluster import SMALL, Cluster, wait_for_output
from tests.support.processes import wait_until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("scheduling")) as cluster:
        cluster.add_server()
        cluster.add_worker("cold", slots=1)  # first by name, so it wins every tie
        cluster.add_worker("warm", slots=3, memory="384M", pool_size=8, pool_memory="256M")
        yield cluster


@pytest.fixture(scope="module")
def fleet(cluster):
    with cluster.client() as fleet:
        yield fleet


def only_on(cluster, *names):
    for worker in cluster.workers:
        cluster.call("DELETE" if worker.name in names else "POST", f"/v1/workers/{worker.name}/drain")


def pooled(cluster):
    return sum(cluster.worker_status("warm")["warm"].values())


@contextmanager
def sleeping(fleet, count=1, **fields):
    jobs = [fleet.submit("echo up; sleep 600", **SMALL, **fields) for _ in range(count)]
    try:
        for job in jobs:
            wait_for_output(job, b"up")
        yield jobs
    finally:
        for job in jobs:
            job.cancel()
            job.wait()


def test_two_tenants_share_one_slot_by_weight(cluster):
    only_on(cluster)
    with (
        cluster.client(token=cluster.add_tenant("light")) as light,
        cluster.client(token=cluster.add_tenant("heavy", weight=2)) as heavy,
    ):
        jobs = [tenant.submit("true", **SMALL) for tenant in [light] * 3 + [heavy] * 4]
        only_on(cluster, "cold")
        results = sorted((job.wait() for job in jobs), key=lambda result: result.started_at)
    assert [result.tenant[0] for result in results] == list("lhhlhhl")
    assert {result.state for result in results} == {"succeeded"}


def test_a_tenant_at_its_quota_waits_while_others_run(cluster, fleet):
    only_on(cluster, "warm")
    with cluster.client(token=cluster.add_tenant("capped", max_cpus=1)) as capped:
        with sleeping(capped):
            second = capped.submit("true", priority="high", **SMALL)
            assert fleet.run("true", **SMALL).state == "succeeded"
            assert second.status().waiting.endswith("tenant capped may use at most 1 CPU at once")
        assert second.wait().state == "succeeded"


def test_a_job_goes_to_the_host_that_has_a_warm_vm(cluster, fleet):
    only_on(cluster, "warm")
    fleet.run("true", **SMALL)
    wait_until(lambda: pooled(cluster) == 2, "the pool to fill", 120)
    only_on(cluster, "cold", "warm")
    result = fleet.run("true", **SMALL)
    assert (result.worker, result.start) == ("warm", "pool")


def test_the_pool_gives_way_to_jobs_and_grows_back_to_its_budget(cluster, fleet):
    only_on(cluster, "warm")
    worker = cluster.workers[1]
    with sleeping(fleet, 3):
        wait_until(lambda: (pooled(cluster), len(worker.vms())) == (0, 3), "the pool to give way", 120)
    wait_until(lambda: (pooled(cluster), len(worker.vms())) == (2, 2), "the pool to fill", 120)


def of_threads(read, pid):
    found = set()
    for task in Path(f"/proc/{pid}/task").glob("*"):
        with suppress(ProcessLookupError):  # QEMU's I/O threads come and go
            found.add(read(int(task.name)))
    return found


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="a host with one core has none to spare")
def test_a_high_job_gets_a_core_of_its_own(cluster, fleet):
    only_on(cluster, "cold")
    worker = cluster.workers[0]
    wait_until(lambda: not worker.vms(), "earlier VMs to go")
    with sleeping(fleet, priority="high"):
        [vmm] = worker.vms()
        cores = of_threads(lambda thread: tuple(os.sched_getaffinity(thread)), vmm)
        assert cores == {(max(os.sched_getaffinity(0)),)}
        assert of_threads(os.sched_getscheduler, vmm) == {os.SCHED_OTHER}


def test_a_low_job_yields_the_cpu_to_others(cluster, fleet):
    only_on(cluster, "cold")
    job, vms = fleet.submit("sleep 600", priority="low", **SMALL), cluster.workers[0].vms
    try:
        niceness = partial(os.getpriority, os.PRIO_PROCESS)
        wanted = [{min(niceness(0) + 10, 19)}]
        wait_until(lambda: [of_threads(niceness, vmm) for vmm in vms()] == wanted, "a low priority", 120)
    finally:
        job.cancel()
    assert job.wait().state == "cancelled"

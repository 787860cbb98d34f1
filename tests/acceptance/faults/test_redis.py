"""A whole fleet on a Redis behind TLS, and on ones that fail over."""

from contextlib import ExitStack

import pytest

from tests.support.cluster import SMALL, Cluster
from tests.support.faults import LEASE, PATIENCE, running, stalled, starts
from tests.support.processes import wait_until
from tests.support.redis import ForwardedPair, RedisServer, SentinelGroup
from tests.support.tls import make_certificates


@pytest.mark.full
def test_a_fleet_runs_on_a_redis_with_tls_and_a_password(tmp_path):
    with (
        RedisServer(
            tmp_path / "redis", tls=make_certificates(tmp_path / "tls"), password="p@ss/word"
        ) as redis,
        Cluster(tmp_path, redis=redis) as cluster,
    ):
        parts = cluster.add_server(), cluster.add_worker()
        with cluster.client() as client:
            assert client.run("echo hi", **SMALL).stdout == b"hi\n"
    assert not any("p%40ss" in part.log.read_text() or "p@ss" in part.log.read_text() for part in parts)


@pytest.mark.full
@pytest.mark.parametrize("master", ["dies", "hangs"])
def test_running_and_queued_jobs_outlive_a_sentinel_failover(tmp_path, master):
    with ExitStack() as stack:
        group = stack.enter_context(SentinelGroup(tmp_path / "redis", password="secret"))
        cluster = stack.enter_context(Cluster(tmp_path, redis=group, slots=1, lease=LEASE))
        cluster.add_server()
        cluster.add_worker()
        client = stack.enter_context(cluster.client(patience=PATIENCE))
        blocker = running(client, "echo started; while sleep 0.2; do echo more; done", max_faults=0)
        queued = [client.submit(f"echo {n}", **SMALL, max_faults=0) for n in range(3)]

        old = group.wait_for_master()
        if master == "dies":
            group.kill_master()
        else:
            [replica] = (server for server in group.servers if server is not old)
            with replica.client() as copy:
                wait_until(lambda: copy.exists(f"sf:job:{queued[-1].id}"), "the replica to catch up")
            stack.enter_context(stalled(old))
        wait_until(lambda: group.wait_for_master() is not old, "the failover", 120)

        heard = len(b"".join(chunk.data for chunk in blocker.logs()))
        wait_until(lambda: len(b"".join(chunk.data for chunk in blocker.logs())) > heard, "more output", 120)
        blocker.cancel()
        jobs = [*queued, client.submit("echo 3", **SMALL)]
        assert [job.wait(PATIENCE).stdout for job in jobs] == [b"%d\n" % n for n in range(4)]
        assert blocker.wait(PATIENCE).state == "cancelled"
        assert [starts(cluster, job) for job in (blocker, *jobs)] == [1] * 5


def test_running_and_queued_jobs_outlive_a_failover_without_sentinel(tmp_path):
    with ExitStack() as stack:
        pair = stack.enter_context(ForwardedPair(tmp_path / "redis"))
        cluster = stack.enter_context(Cluster(tmp_path, redis=pair, slots=1, lease=LEASE))
        cluster.add_server()
        cluster.add_worker()
        client = stack.enter_context(cluster.client(patience=PATIENCE))
        blocker = running(client, "echo started; sleep 600", max_faults=0)
        queued = client.submit("echo 0", **SMALL, max_faults=0)

        pair.swap_roles()
        with pair.old.client() as old:
            wait_until(lambda: "errorstat_READONLY" in old.info("errorstats"), "a write to be refused")
            pair.move_address()
            blocker.cancel()
            jobs = [queued, client.submit("echo 1", **SMALL)]
            assert [job.wait(PATIENCE).stdout for job in jobs] == [b"0\n", b"1\n"]
            assert blocker.wait(PATIENCE).state == "cancelled"
            assert [starts(cluster, job) for job in (blocker, *jobs)] == [1] * 3
            wait_until(lambda: len(old.client_list()) == 1, "the fleet to leave the old master")

"""Two servers and two workers around a real Redis and a real S3 server, each of which goes away in turn."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from sandfleet import Client
from tests.support.cluster import SMALL, Cluster
from tests.support.faults import (
    LEASE,
    PATIENCE,
    UNTIL_PAUSED,
    add_warm_worker,
    logged,
    restored,
    running,
    stalled,
    starts,
)
from tests.support.processes import scaled, wait_until
from tests.support.relay import Relay
from tests.support.s3 import S3Server


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as s3:
        yield s3


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, s3):
    with Cluster(tmp_path_factory.mktemp("outages"), s3=s3, slots=1, lease=LEASE) as cluster:
        cluster.add_server()
        cluster.add_server()
        add_warm_worker(cluster)
        cluster.add_worker()
        yield cluster


@pytest.fixture
def client(cluster, s3):
    s3.start()
    with restored(cluster) as client:
        yield client


def test_either_server_tells_of_the_jobs_of_either_worker(cluster, client, s3, tmp_path):
    with cluster.client(1) as other, closing(s3.client()) as objects:
        clients = [client, other]
        ids = [clients[n % 2].submit(f"echo {n} | tee out", **SMALL, artifacts=["out"]).id for n in range(6)]
        jobs = [clients[1 - n % 2].job(job_id) for n, job_id in enumerate(ids)]
        results = [job.wait(PATIENCE) for job in jobs]
        for n, (job, result) in enumerate(zip(jobs, results, strict=True)):
            text, [artifact] = b"%d\n" % n, result.artifacts
            assert (result.state, result.stdout, starts(cluster, job)) == ("succeeded", text, 1)
            assert artifact.sha256 == hashlib.sha256(text).hexdigest()
            assert [path.read_bytes() for path in job.download(tmp_path / job.id)] == [text]
            key = artifact.uri.removeprefix(s3.url() + "/")
            assert objects.get_object(Bucket=s3.bucket, Key=key)["Body"].read() == text
    assert {result.worker for result in results} == {worker.name for worker in cluster.workers}


def test_a_lost_reply_to_a_submit_does_not_double_the_job(cluster, client):
    labels = {"reply": "lost"}
    with Relay(cluster.servers[0].port) as relay:
        relay.lose_reply(b"HTTP/1.1 201")
        with Client(f"http://127.0.0.1:{relay.port}", token=cluster.token) as unlucky:
            result = unlucky.run("true", **SMALL, labels=labels)
    assert (len(relay.lost), result.state) == (1, "succeeded")
    assert [status.id for status in client.jobs(labels=labels)] == [result.id]


def test_a_wait_and_a_log_stream_ride_out_restarts_of_their_server(cluster, client):
    job = client.submit("n=0; while :; do n=$((n + 1)); echo $n; sleep 0.05; done", **SMALL)
    server, chunks = cluster.servers[0], []

    def hear_more():
        heard = len(chunks)
        wait_until(lambda: len(chunks) > heard + 2, "more output", 120)

    def follow():
        for chunk in job.logs(follow=True):
            chunks.append(chunk.data)

    with ThreadPoolExecutor() as threads:
        waiting, following = threads.submit(job.wait), threads.submit(follow)
        try:
            for end in (server.kill, server.stop):
                hear_more()
                end()
                server.start()
            hear_more()
        finally:
            job.cancel()
    following.result()
    lines = waiting.result().stdout.splitlines()
    assert b"".join(chunks) == waiting.result().stdout
    assert lines == [b"%d" % (n + 1) for n in range(len(lines))]


@pytest.mark.full
def test_a_long_outage_of_redis_ends_no_job_and_is_not_charged_to_its_timeout(cluster, client):
    timeout = LEASE + scaled(8)
    job = running(client, UNTIL_PAUSED, timeout=timeout, max_faults=0)
    cluster.redis.kill()
    time.sleep(timeout + 1)  # the outage
    cluster.redis.start()
    result = job.wait(PATIENCE)
    assert (result.state, result.attempts, result.stdout) == ("succeeded", 1, b"started\ncontinued\n")


@pytest.mark.full
def test_a_server_starts_and_takes_jobs_while_s3_hangs(cluster, client, s3):
    with stalled(s3):
        cluster.servers[0].kill()
        cluster.servers[0].start()
        job = client.submit("echo kept", **SMALL)
    assert job.wait(PATIENCE).stdout == b"kept\n"


def test_an_outage_of_s3_delays_a_result_and_does_not_lose_it(cluster, client, s3, tmp_path):
    s3.kill()
    job = client.submit("echo kept | tee out", **SMALL, artifacts=["out"], max_faults=0)

    def given_up_once():
        return any(
            logged(worker, "will try again", job=job.id, what="storing an artifact")
            for worker in cluster.workers
        )

    wait_until(given_up_once, "a worker to miss the store", 300)
    wait_until(lambda: not any(worker.vms() for worker in cluster.workers), "the VM to go meanwhile")
    assert job.status().state == "running"
    s3.start()
    result = job.wait(PATIENCE)
    assert (result.state, result.attempts, result.stdout) == ("succeeded", 1, b"kept\n")
    assert [path.read_bytes() for path in job.download(tmp_path)] == [b"kept\n"]

"""A tenant's image in a real S3 server, which goes away or returns wrong bytes while a job reads from it."""

import hashlib
import random
import re
import time
from contextlib import closing

import pytest

from tests.support.cluster import Cluster
from tests.support.faults import PATIENCE, logged
from tests.support.processes import wait_until
from tests.support.s3 import S3Server
from tests.support.templates import SHAPE, built, template

MIB = 1 << 20
FILES = {name: random.Random(name).randbytes(8 * MIB) for name in ("a", "b", "c", "d")}


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as s3:
        yield s3


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, s3):
    context = tmp_path_factory.mktemp("context")
    for name, content in FILES.items():
        (context / name).write_bytes(content)
    with Cluster(tmp_path_factory.mktemp("lazy"), s3=s3, retention_every=0.5, keep_parts=2) as cluster:
        cluster.add_server()
        # A cache this small is not filled in the background.
        cluster.add_worker(snapshot_cache="64M")
        built(cluster, "app", context, f"FROM base\nCOPY {' '.join(FILES)} /data/\n")
        yield cluster


def own_files(cluster):
    return list(cluster.workers[0].home.glob("worker/machines/parts/*.default.*"))


def own_bytes(cluster):
    return sum(path.stat().st_blocks * 512 for path in own_files(cluster))


def empty_cache(cluster):
    for path in own_files(cluster):
        path.unlink(missing_ok=True)


def packs(s3):
    with closing(s3.client()) as objects:
        listed = objects.list_objects_v2(Bucket=s3.bucket)["Contents"]
    return [each["Key"] for each in listed if re.search(r"/parts/[0-9a-f]{32}-", each["Key"])]


def md5(name):
    return hashlib.md5(FILES[name], usedforsecurity=False).hexdigest()


def test_a_worker_fetches_only_what_a_job_reads(cluster):
    with cluster.client() as fleet:
        result = fleet.run("head -c 4096 /data/a | wc -c", template="app", **SHAPE)
    assert (result.state, result.stdout) == ("succeeded", b"4096\n")
    assert 0 < own_bytes(cluster) < 6 * MIB


@pytest.mark.parametrize("outage", [5, pytest.param(60, marks=pytest.mark.full)])
def test_a_command_waits_while_the_store_is_away_and_that_is_not_its_time(cluster, s3, outage):
    def waits():
        return len(logged(cluster.workers[0], "will try again", what="reading a stored image"))

    with cluster.client() as fleet, fleet.sandbox(template="app", **SHAPE) as box:
        box.exec("head -c 1000000 /data/b | md5sum")
        s3.kill()
        empty_cache(cluster)
        try:
            before, command = waits(), box.spawn("md5sum < /data/b", timeout=outage * 0.8)
            wait_until(lambda: waits() > before, "the read to stall")
            time.sleep(outage)
        finally:
            s3.start()
        result = command.wait()
        assert (result.exit_code, result.stdout.decode().split()[0]) == (0, md5("b"))


def test_a_job_that_needs_a_damaged_chunk_is_errored_with_its_name(cluster, s3):
    with closing(s3.client()) as objects, cluster.client() as fleet:

        def put(key, content):
            objects.put_object(Bucket=s3.bucket, Key=key, Body=content)

        def run():
            return fleet.submit("md5sum < /data/c", template="app", max_faults=1, **SHAPE).wait(PATIENCE)

        stored = {
            key: objects.get_object(Bucket=s3.bucket, Key=key)["Body"].read()
            for key in own_packs(cluster, s3)
        }
        for key, content in stored.items():
            put(key, content[:200] + bytes(len(content) - 200))
        empty_cache(cluster)
        result = run()
        assert (result.state, result.stdout) == ("errored", b"")
        assert re.search(r"image .* is damaged: chunk [0-9a-f]{64} in s3://", result.reason), result.reason
        assert cluster.worker_status(cluster.workers[0].name)["state"] == "ready"
        for key, content in stored.items():
            put(key, content)
        assert run().stdout.decode().split()[0] == md5("c")


def own_packs(cluster, s3):
    with closing(cluster.redis.client()) as redis:
        names = {key: re.search(r"parts/(\w+)-", key)[1] for key in packs(s3)}
        return [key for key, name in names.items() if redis.hget(f"sf:part:{name}", "payer")]


def test_a_removed_template_leaves_the_store_and_the_worker(cluster, s3):
    with cluster.client() as fleet:
        fleet.run("true", template="app", **SHAPE)
    own = set(own_packs(cluster, s3))
    assert own
    template(cluster, "remove", "app")
    wait_until(lambda: not own & set(packs(s3)) and not own_files(cluster), "its chunks to go")

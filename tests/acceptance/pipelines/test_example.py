"""The example pipeline on two workers and a real S3, while its client, the server and a worker are killed."""

import json
import shutil
import subprocess

import pytest

from tests.support.cluster import SANDFLEET, Cluster, clean_environment
from tests.support.faults import LEASE, PATIENCE
from tests.support.guides import CHECKOUT
from tests.support.processes import wait_until
from tests.support.s3 import S3Server

pytestmark = pytest.mark.full

SHARDS = [f"test-{number}" for number in range(4)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    with S3Server(folder / "s3") as s3:
        if not s3.real:
            pytest.skip("SeaweedFS is missing; run infra/test once")
        with Cluster(folder, s3=s3, lease=LEASE, quarantine_after=0, slots=1) as cluster:
            cluster.add_server()
            cluster.add_worker()
            cluster.add_worker()
            yield cluster


@pytest.fixture
def example(tmp_path):
    return shutil.copytree(CHECKOUT / "examples/pipeline", tmp_path / "pipeline")


def start(cluster, example):
    argv = [*SANDFLEET, "batch", "pipeline.yaml", "--out", "results.jsonl", "--artifacts", "out"]
    env = clean_environment(url=cluster.servers[0].url, token=cluster.token)
    return subprocess.Popen(argv, cwd=example, env=env, stdin=subprocess.DEVNULL)


def results(example):
    return {
        each["name"]: each for each in map(json.loads, (example / "results.jsonl").read_text().splitlines())
    }


def report(example):
    return (example / "out/report/report.txt").read_text().split()[::2]


def test_it_ends_rightly_through_kills_and_a_second_run_repeats_only_what_changed(cluster, example):
    shard = example / "project/shard"
    shard.write_text(shard.read_text().replace("mkdir", "sleep 3; mkdir"))  # so that a kill finds it running
    with cluster.client(patience=PATIENCE) as fleet:

        def running(*names):
            return wait_until(
                lambda: next((job for job in fleet.jobs(state="running") if job.name in names), None),
                names,
                900,
            )

        client = start(cluster, example)
        running("build")
        client.kill()
        client.wait()
        cluster.servers[0].kill()
        cluster.servers[0].start()
        client = start(cluster, example)
        victim = running(*SHARDS)
        (worker := next(each for each in cluster.workers if each.name == victim.worker)).kill()
        worker.start()
        running(*set(SHARDS) - {victim.name})
        cluster.servers[0].kill()
        cluster.servers[0].start()
        assert client.wait(PATIENCE * 3) == 0

        first = results(example)
        assert len(list(fleet.jobs())) == len(first) == 7, "no job was submitted twice"
        assert {name for name, each in first.items() if each["state"] != "succeeded"} == {"on-failure"}
        assert first["on-failure"]["skipped"]
        assert [each["outcome"] for each in first[victim.name]["history"]] == ["fault", "succeeded"]
        assert len({first[name]["worker"] for name in SHARDS}) == 2
        assert report(example) == ["passed"] * 8

    pipeline = example / "pipeline.yaml"
    pipeline.write_text(
        pipeline.read_text().replace("./shard 3 4", "yes 6 9 | head -3 >> cases.txt; ./shard 3 4")
    )
    assert start(cluster, example).wait(PATIENCE * 3) == 1
    second = results(example)
    again = {name: each["state"] for name, each in second.items() if each["id"] != first[name]["id"]}
    assert again == {"test-3": "failed", "report": "succeeded", "on-failure": "succeeded"}
    assert sorted(report(example)) == ["FAILED", *["passed"] * 8]

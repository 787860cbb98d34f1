"""The first release leaves work in a real fleet, which is upgraded by the changelog's steps and goes on."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from sandfleet import Unauthorized
from tests.compatibility.upgrade import first_work
from tests.compatibility.upgrade.first_work import OWN, SECRET, SMALL
from tests.support.cluster import Cluster, Embedded, clean_environment
from tests.support.processes import scaled
from tests.support.s3 import S3Server

pytestmark = pytest.mark.full
LOOK = "cat a; cd /dev/shm; cat b; rm count; until test -s count; do sleep 0.1; done; ls /sys/module"


def work_with_the_first_release(env, folder):
    subprocess.run(
        [sys.executable, first_work.__file__], env=env, cwd=folder, check=True, timeout=scaled(1200)
    )


@contextmanager
def deployed(release, folder, work):
    with S3Server(folder / "s3") as s3:
        cluster = Cluster(folder, s3=s3, share_bases=False)
        today = dict(cluster.env)
        cluster.env |= release.variables
        del cluster.env["SANDFLEET_PRIMING"]
        with cluster:
            server, worker = cluster.add_server(), cluster.add_worker()
            client = clean_environment(url=server.url, token=cluster.token)
            work_with_the_first_release(client | release.variables, work)
            worker.signal(signal.SIGTERM)
            assert worker.wait() == 0
            cluster.env = today
            server.stop()
            server.start()
            worker.start()
            yield cluster


@contextmanager
def embedded(release, folder, work):
    settings = {"accel": "tcg", "pool_size": 0, "idle_stop": 0}
    with Embedded(folder / "home", **settings) as old:
        old.env |= release.variables
        work_with_the_first_release(old.env, work)
    with Embedded(folder / "home", **settings) as new:
        yield new


@pytest.fixture(scope="module", params=[deployed, embedded])
def upgraded(request, release, tmp_path_factory):
    work = tmp_path_factory.mktemp("work")
    with request.param(release, tmp_path_factory.mktemp("fleet"), work) as fleet, fleet.client() as client:
        made = json.loads((work / "made.json").read_text())
        yield SimpleNamespace(fleet=fleet, client=client, work=work, **made)


def test_finished_jobs_have_their_output_and_artifacts(upgraded, tmp_path):
    job = upgraded.client.job(upgraded.succeeded)
    result = job.wait()
    assert (result.state, result.stdout, result.stderr) == ("succeeded", b"out\377\n", b"err\n")
    job.download(tmp_path)
    then = (upgraded.work / "downloaded/out/a").read_bytes()
    assert (len(then), (tmp_path / "out/a").read_bytes() == then) == (3_000_000, True)
    assert str((tmp_path / "out/b").readlink()) == "a"
    failed = upgraded.client.job(upgraded.failed).wait()
    assert (failed.exit_code, failed.stdout, [each.outcome for each in failed.history]) == (
        3,
        b"try\n",
        ["failed"] * 2,
    )


def test_a_queued_job_runs_with_its_upload_template_and_secret(upgraded):
    result = upgraded.client.job(upgraded.queued).wait()
    assert result.state == "succeeded", result.reason
    assert result.stdout.startswith(b"an upload\nbuilt\n")
    assert result.stdout.endswith(b" %d\n" % len(SECRET))
    assert SECRET.encode() not in result.stdout


def test_a_suspended_job_goes_on_with_its_memory(upgraded, tmp_path):
    job = upgraded.client.job(upgraded.suspended)
    result = job.wait()
    assert (result.state, result.attempts) == ("succeeded", 1), result.reason
    mark = result.stdout.split()[1].decode()
    assert result.stdout.decode() == f"before {mark}\nafter {mark}\n"
    assert [path.read_text() for path in job.download(tmp_path)] == [f"after {mark}\n"]


def test_a_half_done_batch_runs_only_the_rest(upgraded):
    results = upgraded.work / "results.jsonl"
    done = [json.loads(line)["id"] for line in results.read_text().splitlines()]
    upgraded.fleet.cli("batch", "jobs.jsonl", "--out", results.name, cwd=upgraded.work, check=True)
    now = [json.loads(line) for line in results.read_text().splitlines()]
    assert [each["stdout"] for each in now] == [f"item {n}\n" for n in range(4)]
    assert [each["id"] for each in now[:2]] == done
    [batch] = upgraded.client.batches()
    assert len(list(upgraded.client.jobs(batch=batch.id))) == 4


def test_a_frozen_sandbox_still_runs_its_process_and_can_be_frozen_and_forked(upgraded):
    box = upgraded.client.get_sandbox(upgraded.sandbox)
    seen = box.exec(LOOK, timeout="2m").stdout
    assert seen.startswith(b"on disk\nin memory\n")
    assert (b"virtio_blk" in seen, b"virtio_balloon" in seen) == (True, False), "it is that release's guest"
    assert SECRET.encode() not in box.exec("echo $PLAIN").stdout
    assert box.exec("echo ${#PLAIN}").stdout == b"%d\n" % len(SECRET)
    box.freeze()
    [child] = box.fork(1)
    assert [each.exec(LOOK, timeout="2m").stdout for each in (box, child)] == [seen, seen]
    child.destroy()
    counter = box.process(upgraded.counter)
    counter.kill()
    assert counter.wait().stdout.strip().isdigit(), "what it printed before the upgrade"
    box.destroy()


def test_a_sandbox_of_a_stock_template_opens_without_that_releases_cache(upgraded):
    box = upgraded.client.get_sandbox(upgraded.stock)
    assert box.exec("cat /dev/shm/b").stdout == b"in memory\n"
    box.destroy()


def test_jobs_start_from_a_snapshot_its_disk_and_a_frozen_stage(upgraded):
    run = upgraded.client.run
    assert run("cat a /dev/shm/b", from_=upgraded.snapshot).stdout == b"on disk\nin memory\n"
    assert run("cat a; ls /dev/shm", from_=upgraded.snapshot, disk_only=True).stdout == b"on disk\n"
    assert run("cat /dev/shm/stage", from_=upgraded.stage).stdout == b"staged\n"


def test_a_template_runs_jobs_and_is_a_base_for_builds(upgraded):
    assert upgraded.client.run("echo $TOOLS; cat /mark", **OWN).stdout == b"1\nbuilt\n"
    build = upgraded.client.build_template("more", base="tools", run=["echo more >> /mark"], **SMALL).wait()
    assert build.state == "succeeded", build.reason
    assert upgraded.client.run("cat /mark", template="more", **SMALL).stdout == b"built\nmore\n"


def test_tokens_stay_valid_or_revoked(upgraded):
    assert upgraded.token["id"] in [each.id for each in upgraded.client.tokens()]
    if isinstance(upgraded.fleet, Cluster):  # an embedded fleet asks for none
        with upgraded.fleet.client(token=upgraded.token["token"]) as client:
            assert client.job(upgraded.succeeded).status().state == "succeeded"
        with upgraded.fleet.client(token=upgraded.revoked["token"]) as client, pytest.raises(Unauthorized):
            client.job(upgraded.succeeded).status()


def test_the_audit_trail_is_whole_and_goes_on(upgraded):
    upgraded.client.set_secret("NEW", "a new value")
    then = (upgraded.work / "trail.jsonl").read_bytes()
    now = upgraded.fleet.cli("audit", check=True).stdout
    assert len(now) > len(then) > 0
    assert now.startswith(then)
    upgraded.fleet.cli("audit", "--verify", check=True)

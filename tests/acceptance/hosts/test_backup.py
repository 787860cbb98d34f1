"""`backup`, `restore`, `verify` and `doctor`, on real VMs."""

import json
import signal
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from sandfleet import NotFound, Unauthorized
from tests.support.backups import contents, flip
from tests.support.cluster import SMALL, Cluster, Embedded, sandfleet, variables, wait_for_output
from tests.support.counter import COUNT, counts_on
from tests.support.embedded import assert_one_message, running
from tests.support.processes import wait_until
from tests.support.s3 import S3Server
from tests.support.templates import SHAPE

pytestmark = pytest.mark.full

QUICK_RETENTION = {"retention_every": 0.5, "keep_parts": 2, "rescue_within": 2}
SECRET = "a secret of some length"


@dataclass
class Work:
    """One of each kind of thing that a fleet stores."""

    job: str
    box: str
    process: str
    word: str

    @classmethod
    def make(cls, fleet, folder):
        fleet.set_secret("TOKEN", SECRET)
        assert (
            fleet.build_template("app", base="base", run=["echo built >/built"], **SHAPE).wait().state
            == "succeeded"
        )
        (folder / "input").write_text("uploaded")
        command = "cp input /data/file; cp input report; echo logged"
        job = fleet.submit(
            command, inputs=[folder / "input"], artifacts=["report"], volumes="data:/data", **SMALL
        )
        assert job.wait().state == "succeeded"
        box = fleet.sandbox(**SMALL)
        box.write("file", b"at the backup")
        word = counts_on(process := box.spawn(COUNT))
        box.pause()
        return cls(job.id, box.id, process.id, word)

    def go_on_and_remove(self, fleet):
        box = fleet.get_sandbox(self.box)
        box.resume()
        box.write("file", b"later")
        box.freeze()
        assert fleet.run("echo later >/data/file", volumes="data:/data", **SMALL).state == "succeeded"
        fleet.job(self.job).remove()
        fleet.remove_volume("data")
        fleet.remove_template("app")
        fleet.remove_secret("TOKEN")
        fleet.prune(older_than=0)

    def assert_sandbox_runs_on(self, fleet):
        box = fleet.get_sandbox(self.box)
        assert box.state == "frozen"
        box.resume()
        assert (counts_on(box.process(self.process)), box.read("file")) == (self.word, b"at the backup")
        box.freeze()

    def assert_opens(self, fleet, folder):
        self.assert_sandbox_runs_on(fleet)
        command = f'cat /built /data/file; test "$TOKEN" = "{SECRET[:5]}""{SECRET[5:]}"'
        result = fleet.run(command, template="app", volumes="data:/data", secrets=["TOKEN"], **SHAPE)
        assert (result.stdout, result.exit_code) == (b"built\nuploaded", 0)
        assert fleet.job(self.job).wait().stdout == b"logged\n"
        assert [path.read_text() for path in fleet.job(self.job).download(folder)] == ["uploaded"]
        fleet.verify_audit()
        assert "fleet.restored" in {json.loads(line)["event"] for line in fleet.audit_lines()}


def stored_data(done):
    return next(check for check in json.loads(done.stdout)["checks"] if check["name"] == "stored data")


@contextmanager
def submitting(cluster):
    """Jobs that stay queued, one after another, so that the ledger changes all the time. Yields their ids."""
    ids, is_over = [], threading.Event()

    def submit():
        with cluster.client() as fleet:
            while not is_over.is_set() and len(ids) < 5000:
                ids.append(fleet.submit("true", delay="1h", **SMALL).id)

    (thread := threading.Thread(target=submit)).start()
    try:
        wait_until(lambda: len(ids) > 20, "the first submits")
        yield ids
    finally:
        is_over.set()
        thread.join()


def test_a_fleet_that_has_gone_on_is_restored_on_an_empty_redis(tmp_path):
    with S3Server(tmp_path / "s3") as s3, Cluster(tmp_path, s3=s3, slots=3, **QUICK_RETENTION) as cluster:

        def command(*arguments, check=True, **settings):
            env = cluster.env | variables(home=tmp_path / "operator", **settings)
            return sandfleet(*arguments, "--json", env=env, check=check)

        def objects(folder):
            prefix = f"{cluster.store_url.removeprefix(s3.url())[1:]}/{folder}/"
            pages = s3.client().get_paginator("list_objects_v2").paginate(Bucket=s3.bucket, Prefix=prefix)
            return {each["Key"] for page in pages for each in page.get("Contents", [])}

        server, worker = cluster.add_server(), cluster.add_worker()
        fleet, redis, backup = cluster.client(), cluster.redis.client(), tmp_path / "fleet.zip"
        work = Work.make(fleet, tmp_path)
        token = cluster.call("POST", "/v1/tokens", json={"tenant": "default"})
        busy = fleet.submit(
            'echo "attempt $SANDFLEET_ATTEMPT"; test $SANDFLEET_ATTEMPT = 2 || sleep 1000', group="g", **SMALL
        )
        queued = fleet.submit("cat input", inputs=[tmp_path / "input"], group="g", **SMALL)
        wait_for_output(busy, b"attempt 1")
        with submitting(cluster) as load:
            before = len(load)
            made = json.loads(command("backup", backup, "--keep", "1h").stdout)
        assert backup.stat().st_mode & 0o777 == 0o600
        assert [each["id"] for each in json.loads(command("backup", "--list").stdout)] == [made["id"]]

        busy.cancel()
        assert queued.wait().state == "succeeded"
        work.go_on_and_remove(fleet)
        cluster.call("DELETE", f"/v1/tokens/{token['id']}")
        with pytest.raises(Unauthorized):
            cluster.client(token=token["token"]).status()
        new_key = {"fleet_key": "n" * 64, "old_fleet_key": cluster.env["SANDFLEET_FLEET_KEY"]}
        (box := fleet.get_sandbox(work.box)).write("file", b"at the end")  # so it runs when Redis is lost
        wait_until(
            lambda: any(b"parts/" in each for each in redis.zrange("sf:deferred", 0, -1)), "collection"
        )
        assert json.loads(command("verify").stdout)["ok"]
        elsewhere = cluster.redis.url.removesuffix("/0") + "/1"
        assert_one_message(command("restore", backup, check=False), "holds a ledger already")
        assert b"still running" in command("restore", backup, check=False, redis_url=elsewhere).stderr

        server.stop()
        worker.kill()
        redis.flushall()
        (cut := tmp_path / "cut.zip").write_bytes(backup.read_bytes()[:-100])
        (changed := tmp_path / "changed.zip").write_bytes(backup.read_bytes())
        flip(changed, 500)
        for source, settings, cause in (
            (cut, {}, "cut or damaged"),
            (changed, {}, "cut or damaged"),
            (backup, {"fleet_key": "x" * 64}, "is not the key"),
            (backup, {"store_url": s3.url("another")}, "SANDFLEET_STORE_URL"),
        ):
            assert_one_message(command("restore", source, check=False, **settings), cause)
        assert_one_message(command("verify", check=False), "holds no ledger")
        assert (stored_data(command("doctor", check=False))["status"], contents(redis)) == ("note", {})
        assert json.loads(command("restore", backup, **new_key).stdout)["kept_until"] == made["kept_until"]
        server.start()
        worker.start()

        assert (busy.wait().stdout, queued.wait().stdout) == (b"attempt 2\n", b"uploaded")
        rescued = wait_until(
            lambda: box.status().rollback and box.status().rollback.rescued, "the later disk", 180
        )
        work.assert_opens(fleet, tmp_path / "out")
        assert fleet.run("cat file", from_=rescued).stdout == b"at the end"
        cluster.client(token=token["token"]).status()
        kept = [job for job in load if redis.exists(f"sf:job:{job}")]
        assert before <= len(kept) < len(load)
        assert kept == load[: len(kept)]
        assert fleet.status().queued == len(kept)
        with pytest.raises(NotFound):
            fleet.job(load[-1]).status()

        worker.stop()
        cluster.add_worker("without-a-cache")
        box.write("other", b"")
        assert counts_on(box.process(work.process)) == work.word
        box.freeze()
        assert json.loads(command("verify").stdout)["problems"] == []
        assert stored_data(command("doctor", check=False))["status"] in ("ok", "note")

        fleet.job(work.job).remove()
        assert any(work.job in key for key in objects("jobs"))
        command("backup", "--release", made["id"])
        wait_until(lambda: not any(work.job in key for key in objects("jobs")), "its objects to be deleted")
        for key in objects("parts"):
            s3.client().delete_object(Bucket=s3.bucket, Key=key)
        done = command("verify", "--quick", check=False)
        lost = {(each["kind"], each["name"]) for each in json.loads(done.stdout)["problems"]}
        assert (
            done.returncode,
            lost >= {("sandbox", work.box), ("volume", "data"), ("template", "app@1")},
        ) == (1, True)
        done = command("doctor", check=False)
        assert (done.returncode, stored_data(done)["status"]) == (1, "problem")


def test_an_embedded_fleet_is_restored_into_another_home_from_when_it_was_up_or_down(tmp_path):
    (config := tmp_path / "config.toml").write_text('keep_jobs = "20d"\n')
    up, down = tmp_path / "up.zip", tmp_path / "down.zip"
    with Embedded(tmp_path / "old", share_bases=True, config=config, **QUICK_RETENTION) as old:
        assert_one_message(old.cli("backup", up), "has no embedded fleet")
        with old.client() as fleet:
            work = Work.make(fleet, tmp_path)
            busy = fleet.submit(
                'echo "attempt $SANDFLEET_ATTEMPT"; test $SANDFLEET_ATTEMPT = 2 || sleep 1000', **SMALL
            )
            wait_for_output(busy, b"attempt 1")
            assert old.json("backup", up)["embedded"]
            assert_one_message(old.cli("restore", up), "has a fleet already")
            busy.cancel()
            assert busy.wait().state == "cancelled"
        old.cli("down", check=True)
        old.cli("backup", down, check=True)
        assert not old.json("status")["up"]
        assert_one_message(old.cli("restore", up), "has a fleet already")
        with old.client() as fleet:
            work.go_on_and_remove(fleet)
    assert {path.stat().st_mode & 0o777 for path in (up, down)} == {0o600}

    with Embedded(tmp_path / "new", rescue_within=2) as new:
        (changed := tmp_path / "changed.zip").write_bytes(up.read_bytes())
        flip(changed, changed.stat().st_size // 2)
        assert_one_message(new.cli("restore", changed), "cut or damaged")
        assert not new.home.exists()
        with running(new, "restore", up) as restoring:
            wait_until(lambda: (new.home / "objects").exists(), "the restore to begin")
            restoring.send_signal(signal.SIGKILL)
        assert_one_message(new.cli("up"), "only a part of a ledger")
        new.cli("restore", up, check=True)
        assert (new.home / "restored-config.toml").read_text() == config.read_text()
        assert {
            path.stat().st_mode & 0o077 for path in (new.home / "fleet.key", *new.home.glob("objects/**/*"))
        } == {0}
        assert new.json("verify")["ok"]
        with new.client() as fleet:
            assert fleet.job(busy.id).wait().stdout == b"attempt 2\n"
            work.assert_opens(fleet, tmp_path / "out")
        assert stored_data(new.cli("doctor", "--json", check=True))["status"] == "ok"

    with Embedded(tmp_path / "third") as third:
        third.cli("restore", down, check=True)
        with third.client() as fleet:
            work.assert_sandbox_runs_on(fleet)
        third.cli("down", check=True)
        [artifact] = third.home.glob(f"objects/jobs/default/{work.job}/*/artifacts/*")
        flip(artifact)
        assert stored_data(third.cli("doctor", "--json"))["status"] == "ok"  # it reads no bytes
        done = third.cli("verify")
        assert (done.returncode, work.job.encode() in done.stdout, b"damaged" in done.stdout) == (
            1,
            True,
            True,
        )
        assert third.cli("verify", "--quick").returncode == 0
        done = third.cli("doctor", "--json")
        assert (done.returncode, stored_data(done)["status"]) == (1, "problem")
        flip(artifact)
        assert third.cli("verify").returncode == third.cli("doctor").returncode == 0

import json

import pytest

from sandfleet import InvalidRequest
from tests.support.cluster import Cluster
from tests.support.processes import wait_until
from tests.support.templates import SHAPE, built, template


def version(cluster, folder, number, **options):
    built(cluster, "app", folder, f"FROM base\nCOPY <<EOF /version\n{number}\nEOF\n", **options)


@pytest.mark.full
def test_rollback_and_removal_change_new_jobs_and_not_queued_or_frozen_ones(cluster, tmp_path):
    token = cluster.add_tenant("versions", max_cpus=1)
    with cluster.client(token=token) as fleet, cluster.client() as stranger:

        def submit(name="app"):
            return fleet.submit("cat /version", template=name, **SHAPE)

        for number in (1, 2):
            version(cluster, tmp_path, number, token=token)
        with pytest.raises(InvalidRequest, match="no template 'app'"):
            stranger.submit("true", template="app")
        box = fleet.sandbox(template="app", idle_timeout=0, **SHAPE)  # it takes the tenant's one CPU
        queued = submit()
        assert template(cluster, "rollback", "app", token=token).stdout.strip() == b"app@1"
        history = json.loads(template(cluster, "history", "app", "--json", token=token).stdout)
        assert [(each["version"], each["current"]) for each in history] == [(2, False), (1, True)]
        jobs = [queued, submit(), submit("app@2")]
        assert (
            b"is the current version" in template(cluster, "remove", "app@1", token=token, check=False).stderr
        )
        template(cluster, "remove", "app", token=token)
        with pytest.raises(InvalidRequest, match="no template 'app'"):
            submit()
        box.freeze()
        assert [job.wait().stdout for job in jobs] == [b"2\n", b"1\n", b"2\n"]

        version(cluster, tmp_path, 3, token=token)
        assert (submit().wait().template, box.read("/version")) == ("app@3", b"2\n")
        box.destroy()
        template(cluster, "remove", "app", token=token)
        for snapshot in list(fleet.snapshots()):
            fleet.remove_snapshot(snapshot.id)
    wait_until(lambda: not cluster.call("GET", "/v1/tenants/versions")["snapshot_bytes"], "their collection")


@pytest.mark.full
def test_a_second_worker_fetches_a_version_checks_it_and_keeps_it_only_while_it_is_in_use(tmp_path):
    with Cluster(tmp_path / "fleet") as cluster:
        cluster.add_server()
        first = cluster.add_worker()
        version(cluster, tmp_path / "context", 1)
        first.stop()
        second = cluster.add_worker(snapshot_cache="1M", pool_size=2, pool_idle=1)
        digest = json.loads(template(cluster, "show", "app", "--json").stdout)["digest"]

        def cached():
            return list(second.home.glob(f"worker/machines/parts/{digest}.*"))

        [stored] = (tmp_path / "fleet/objects").glob(f"parts/{digest}-*")
        sound = stored.read_bytes()
        stored.write_bytes(sound[:-1])
        with cluster.client() as fleet:
            damaged = fleet.run("true", template="app", max_faults=0, **SHAPE)
            assert (damaged.state, "damaged" in damaged.reason) == ("errored", True), damaged.reason
            stored.write_bytes(sound)

            template(cluster, "warm", "app", 2, *(f"--{name}={value}" for name, value in SHAPE.items()))
            wait_until(
                lambda: list(cluster.worker_status(second.name)["warm"].values()) == [2], "the pool", 120
            )
            stored.unlink()
            result = fleet.run("cat /version", template="app", **SHAPE)
            assert (result.stdout, result.start, result.worker) == (b"1\n", "pool", second.name)
            assert cached(), "it is larger than the cache, but in use"
            template(cluster, "warm", "app", 0)
            wait_until(lambda: not cached(), "the image to leave the cache", 60)

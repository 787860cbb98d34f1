import json

import pytest

from sandfleet import InvalidRequest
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

"""VMs and snapshots that were given a secret which has since been removed or replaced."""

import json

import pytest

from sandfleet import Conflict, Forbidden
from tests.support.cluster import SMALL
from tests.support.processes import wait_until

# A process that keeps the value, and what finds it there. Its length shows, since the value is masked.
KEEP = "echo kept > file; setsid sleep 1000 >/dev/null 2>&1 &"
FIND = "cat file; cat /proc/[0-9]*/environ 2>/dev/null | tr '\\0' '\\n' | grep ^KEY= | sort -u | wc -c"


def test_a_frozen_jobs_memory_closes_with_its_secret_and_its_files_stay_open(cluster, token, fleet):
    fleet.set_secret("KEY", "first-value")
    parent = fleet.run(KEEP, secrets=["KEY"], after="freeze", **SMALL)
    assert fleet.run(FIND, from_=parent.id).stdout == b"kept\n16\n"

    listing = cluster.cli("secret", "remove", "KEY", token=token, check=True).stdout.decode()
    assert [parent.id, parent.snapshot] in [line.split() for line in listing.splitlines()]
    with pytest.raises(Forbidden, match=r"the secret KEY.*disk_only"):
        fleet.submit(FIND, from_=parent.id)
    assert fleet.run(FIND, from_=parent.id, disk_only=True).stdout == b"kept\n0\n"

    def is_refused():
        child = fleet.run(FIND, from_=parent.id)
        return (child.state, child.stdout) == ("cancelled", b"") and "the secret KEY" in child.reason

    # As release 0.1.0 stored it, with only the name. The worker finds the value in the host's state.
    with cluster.redis.client() as redis:
        redis.hset(f"sf:snapshot:{parent.snapshot}", "grant", json.dumps({"secrets": ["KEY"]}))
    assert is_refused()
    fleet.set_secret("KEY", "first-value")
    assert fleet.run(FIND, from_=parent.id).stdout == b"kept\n16\n"
    assert [each.snapshot for each in fleet.set_secret("KEY", "second-value").closed] == [parent.snapshot]
    assert is_refused()


@pytest.mark.full
def test_a_sandbox_with_an_old_value_neither_forks_nor_resumes_but_boots_its_files(fleet):
    fleet.set_secret("KEY", "first-value")
    with fleet.sandbox(secrets=["KEY"], **SMALL) as box:
        box.exec(KEEP)
        [closed] = fleet.set_secret("KEY", "second-value").closed
        assert (closed.source, closed.snapshot) == (box.id, None)
        with pytest.raises(Forbidden, match="replaced"):
            box.fork(1)
        box.freeze()
        with pytest.raises(Conflict, match=f"replaced.*resume --disk-only {box.id}"):
            box.read("file")

        fleet.remove_secret("KEY")
        box.resume(disk_only=True)
        box.freeze()
        assert box.exec(FIND).stdout == b"kept\n0\n"


# One request for each line that it reads, all on one connection.
CALLER = """
import http.client, os, sys
api = http.client.HTTPSConnection("api.test")
for _ in sys.stdin:
    api.request("GET", "/", headers={"x-key": os.environ["KEY"]})
    api.getresponse().read()
"""


@pytest.mark.full
def test_a_running_guest_gets_a_brokered_secrets_new_value_and_loses_a_removed_one(fleet, internet):
    fleet.set_secret("KEY", "first-value", hosts=["api.test"])
    with fleet.sandbox(secrets=["KEY"], network={"allow": ["api.test"]}) as box:
        caller = box.spawn(["python3", "-c", CALLER], interactive=True)

        def sent():
            internet.https.requests.clear()
            caller.write(b"\n")
            return wait_until(lambda: internet.https.requests, "a request")[0][1]["x-key"]

        assert sent() == "first-value"
        assert fleet.set_secret("KEY", "second-value", hosts=["api.test"]).closed == []
        wait_until(lambda: sent() == "second-value", "the new value")
        fleet.remove_secret("KEY")
        wait_until(lambda: sent().startswith("sandfleet-"), "the placeholder")

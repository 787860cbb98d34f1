import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandfleet import SandfleetError
from tests.support.cluster import SMALL, SMALL_FLAGS
from tests.support.processes import wait_until

POLICY = """
destinations: [a.test]
hold:
  - {what: [job, sandbox], network: true, reason: it can reach the outside}
  - {what: artifacts}
"""


@pytest.fixture
def approver(cluster, tenant, tmp_path):
    (tmp_path / "policy.yaml").write_text(POLICY)
    cluster.cli("tenant", "set", tenant, "--policy", tmp_path / "policy.yaml", check=True)
    return cluster.call("POST", "/v1/tokens", json={"tenant": tenant, "roles": ["approve"]})["token"]


def test_a_job_goes_through_both_approvals_and_leaves_a_whole_trail(
    cluster, fleet, token, approver, tmp_path
):
    fleet.set_secret("KEY", "hunter2-hunter2")
    flags = [
        "--allow",
        "a.test",
        "--secret",
        "KEY",
        "--artifact",
        "page",
        "wget",
        "-O",
        "page",
        "http://a.test/",
    ]
    job = cluster.cli("submit", *SMALL_FLAGS, *flags, token=token, check=True).stdout.decode().strip()
    assert b"it can reach the outside" in cluster.cli("show", job, token=token).stdout
    assert json.loads(cluster.cli("spec", job, token=approver).stdout)["secrets"] == ["KEY"]
    cluster.cli("approve", job, "--note", "ticket 7", token=approver, check=True)
    assert (fleet.job(job).wait().state, fleet.job(job).status().export) == ("succeeded", "held")
    assert b"are held" in cluster.cli("artifacts", job, "--out", tmp_path / "out", token=token).stderr
    cluster.cli("approve", job, "--artifacts", token=approver, check=True)
    assert fleet.job(job).download(tmp_path / "out") == [tmp_path / "out/page"]

    wait_until(lambda: "vm.removed" in [each["event"] for each in fleet.audit(job)], "the clean-up's event")
    events = {each["event"]: each for each in fleet.audit(job)}
    assert events.keys() == {
        *("job.submitted", "job.approved", "attempt.started", "network.allowed", "artifacts.stored"),
        *("attempt.ended", "job.ended", "vm.removed", "artifacts.approved", "artifact.downloaded"),
    }
    assert (events["job.submitted"]["secrets"], events["job.approved"]["note"]) == (["KEY"], "ticket 7")
    assert (events["artifacts.stored"]["files"][0]["path"], events["vm.removed"]["clean"]) == ("page", True)

    (export := tmp_path / "trail.jsonl").write_bytes(cluster.cli("audit", token=approver, check=True).stdout)
    heads = [
        cluster.cli("audit", *how, "--json", token=approver).stdout for how in (["--verify"], ["-f", export])
    ]
    assert json.loads(heads[0]) == json.loads(heads[1])
    export.write_text(export.read_text().replace("ticket 7", "ticket 8"))
    assert b"does not match its hash" in cluster.cli("audit", "-f", export).stderr


def test_a_sandbox_starts_once_approved_and_a_resume_meets_the_present_policy(
    cluster, tenant, fleet, approver
):
    with ThreadPoolExecutor() as pool, cluster.client(token=approver) as other:
        starting = pool.submit(fleet.sandbox, network={"allow": ["a.test"]}, **SMALL)
        [held] = wait_until(lambda: list(other.sandboxes(state="held")), "the sandbox")
        other.approve(held.id)
        box = starting.result()
    with box:
        box.write("file", "kept")
        box.freeze()
        cluster.call("PATCH", f"/v1/tenants/{tenant}", json={"policy": {"destinations": []}})
        with pytest.raises(SandfleetError, match=r"the destination a\.test is not allowed"):
            box.read("file")
        assert box.state == "frozen", "a stricter policy must not cost it its state"
        cluster.call("PATCH", f"/v1/tenants/{tenant}", json={"policy": {}})
        assert box.read("file") == b"kept"


def test_a_queued_job_meets_the_policy_of_the_moment_at_which_it_starts(cluster, tenant, fleet, approver):
    job = fleet.submit("true", network={"allow": ["a.test"]}, **SMALL)
    cluster.call("PATCH", f"/v1/tenants/{tenant}", json={"policy": {"destinations": []}})
    cluster.cli("approve", job.id, token=approver, check=True)
    assert (job.wait().state, "present policy" in job.wait().reason) == ("cancelled", True)

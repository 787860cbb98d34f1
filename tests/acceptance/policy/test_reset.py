"""A sandbox starts again from a snapshot, under the same id."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandfleet import Conflict, Forbidden, InvalidRequest, NotFound
from tests.acceptance.policy.test_set_network import AWAKE, BOTH, A, B, reached
from tests.support.cluster import SMALL
from tests.support.counter import COUNT, counts_on
from tests.support.processes import wait_until


def files(box, folder="."):
    return box.exec(["ls", folder]).stdout.decode().split()


def test_each_episode_starts_with_the_snapshots_files_and_processes_and_no_others(cluster, fleet, token):
    [worker] = cluster.workers
    with fleet.sandbox(env={"KEPT": "yes"}, **AWAKE) as box, ThreadPoolExecutor() as pool:
        box.write("task", "to do")
        word = counts_on(counter := box.spawn(COUNT))
        start, noise = box.snapshot(), set()
        for _ in range(2):
            counter.kill()
            playing = pool.submit(box.exec, "touch played; sleep 600")
            wait_until(lambda: "played" in files(box), "the episode")
            status = box.reset(start.id)
            assert (status.id, status.state, status.snapshot) == (box.id, "running", start.id)
            with pytest.raises(NotFound, match="a reset discards"):
                playing.result()
            assert (files(box), counts_on(box.process(counter.id))) == (["task"], word)
            noise.add(box.exec("head -c 16 /dev/urandom").stdout)
        assert len(noise) == 2

        box.freeze()
        answer = cluster.cli("sandbox", "reset", box.id, "--json", token=token, check=True).stdout
        assert (json.loads(answer)["state"], box.processes(), files(box)) == ("running", [], [])
        assert box.exec("echo $KEPT").stdout == b"yes\n"
        wait_until(lambda: len(list((worker.home / "worker/disks").iterdir())) == 1, "the old disks to go")
        events = [(each["event"], each.get("snapshot")) for each in fleet.audit(box.id)]
        assert [snapshot for event, snapshot in events if event == "sandbox.reset"] == [start.id] * 2 + [None]
        assert "sandbox.rescued" not in dict(events)


def test_a_repeat_after_a_lost_reply_keeps_what_was_done_since(cluster, fleet, token):
    with fleet.sandbox(**AWAKE) as box, cluster.servers[0].http(token) as http:
        headers = {"Sandfleet-Request-Id": secrets.token_hex(16)}
        for name in ("first", "second"):
            assert http.post(f"/v1/sandboxes/{box.id}/reset", headers=headers).json()["state"] == "running"
            box.write(name, "")
        assert files(box) == ["first", "second"]
        assert http.post(f"/v1/sandboxes/{box.id}/network", json={}, headers=headers).status_code == 409


@pytest.mark.full
def test_it_never_adds_access_and_takes_away_what_the_snapshot_lacked(fleet):
    with fleet.sandbox(network=A, **AWAKE) as box:
        start = box.snapshot()
        box.set_network(BOTH)
        assert (box.reset(start.id).network.allow, reached(box)) == (A["allow"], "a")
        box.set_network(B)  # a snapshot of its own sets it no limit
        assert (box.reset(start.id).network.allow, reached(box)) == ([], "")
        box.set_network(BOTH)
        assert reached(box) == "ab"
        offline = fleet.run("touch private", after="freeze", **SMALL)
        box.reset(offline.id)
        assert (files(box), reached(box)) == (["private"], "")
        box.reset(box.snapshot().id)
        with pytest.raises(Forbidden, match="could not reach"):
            box.set_network(A)
        box.reset()
        assert (files(box), box.set_network(B).network.allow) == ([], B["allow"])


@pytest.mark.full
def test_a_fork_goes_back_to_the_moment_of_the_fork_also_after_a_freeze(fleet):
    with fleet.sandbox(**AWAKE) as parent:
        parent.write("inherited", "")
        [child] = parent.fork()
    with child:
        origin = child.status().snapshot
        child.write("own", "")
        child.freeze()
        assert [each.in_use for each in fleet.snapshots() if each.id == origin] == [True]
        assert (child.reset().snapshot, files(child)) == (origin, ["inherited"])
        fleet.remove_snapshot(origin)
        with pytest.raises(NotFound, match="expired or been removed"):
            child.reset()


@pytest.mark.full
def test_what_a_new_sandbox_could_not_start_from_is_refused_and_nothing_is_lost(cluster, tenant, fleet):
    def frozen(client=fleet, **fields):
        return client.run("touch theirs", after="freeze", **SMALL | fields).snapshot

    def set_policy(**policy):
        cluster.call("PATCH", f"/v1/tenants/{tenant}", json={"policy": policy})

    fleet.set_secret("KEY", "the-first-value")
    with cluster.client(token=cluster.add_tenant(f"not-{tenant}")) as other:
        foreign = frozen(other)
    larger, with_secret = frozen(memory="160M"), frozen(secrets=["KEY"])
    set_policy(hold=[{"what": "artifacts", "labels": {"data": "customer"}}])
    held = frozen(labels={"data": "customer"})
    fleet.set_secret("KEY", "the-second-value")
    with fleet.sandbox(**AWAKE) as box:
        box.write("mine", "")
        for snapshot, error, cause in [
            ("latest", InvalidRequest, "snapshot"),
            (foreign, NotFound, "no snapshot"),
            (larger, InvalidRequest, "160M of memory"),
            (held, Forbidden, "export is not approved"),
            (with_secret, Forbidden, "has been replaced"),
            (fleet.run("true", **SMALL).id, Conflict, "has not ended with its VM frozen"),
        ]:
            with pytest.raises(error, match=cause):
                box.reset(snapshot)
        set_policy(secrets=[])
        with pytest.raises(Forbidden, match="KEY, which its snapshot may still hold"):
            box.reset(with_secret, disk_only=True)
        set_policy(hold=[{"what": "sandbox", "secrets": ["KEY"]}])
        with pytest.raises(Forbidden, match="is held"):
            box.reset(with_secret, disk_only=True)
        assert files(box) == ["mine"]

        approving = cluster.call("POST", "/v1/tokens", json={"tenant": tenant, "roles": ["approve"]})["token"]
        with cluster.client(token=approving) as approver:
            assert approver.approve(box.id).held_change.snapshot == with_secret
        assert (box.reset(with_secret, disk_only=True).start, files(box)) == ("boot", ["theirs"])
        box.reset(box.snapshot().id)
    with pytest.raises(Conflict, match="destroyed"):
        box.reset()


@pytest.mark.full
def test_volumes_are_saved_first_and_do_not_go_back(fleet):
    with fleet.sandbox(volumes="scores:/scores", **AWAKE) as box:
        box.write("/scores/0", "")
        start = box.snapshot()
        for episode, snapshot in enumerate((start.id, start.id, None), 1):
            box.exec(f"touch /scores/{episode} played")
            box.reset(snapshot)
            assert (files(box), files(box, "/scores")) == ([], [str(n) for n in range(episode + 1)])
        box.exec("truncate -s 10G /scores/huge; touch played")
        with pytest.raises(Conflict, match="would lose files"):
            box.reset(start.id)
        assert files(box) == ["played"]
        box.exec("rm /scores/huge")
        box.reset(start.id)
    assert fleet.run("ls /scores", volumes="scores:/scores", **SMALL).stdout.split() == [
        b"0",
        b"1",
        b"2",
        b"3",
    ]


@pytest.mark.full
def test_a_sandbox_whose_guest_has_crashed_is_reset_and_its_disk_does_not_come_back(fleet):
    with fleet.sandbox(**AWAKE) as box:
        start = box.snapshot()
        box.spawn("touch played; sync; sleep 1; reboot -f")
        wait_until(lambda: box.state == "lost", "the sandbox to be lost", 120)
        status = box.reset(start.id)
        assert (status.state, status.rollback, files(box)) == ("running", None, [])

import hashlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandfleet import Conflict, Forbidden, NotFound, QuotaExceeded
from tests.support.cluster import SMALL, Cluster
from tests.support.counter import COUNT, counted, counts_on
from tests.support.processes import scaled, wait_until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    settings = {"retention_every": 0.5, "keep_parts": scaled(5)}
    with Cluster(tmp_path_factory.mktemp("freezing"), **settings) as cluster:
        cluster.add_server()
        cluster.add_worker(slots=6)
        yield cluster


@pytest.fixture
def fleet(cluster):
    with cluster.client() as client:
        yield client


def used(cluster):
    return cluster.worker_status("worker-1")["used"]["slots"]


def test_a_process_counts_on_through_repeated_freezes_which_end_the_vmm(cluster, fleet):
    with fleet.sandbox(**SMALL) as box:
        counter = box.spawn(COUNT)
        word = counts_on(counter)
        for _ in range(3):
            box.freeze()
            assert (box.state, cluster.workers[0].vms(), used(cluster)) == ("frozen", set(), 0)
            assert counts_on(counter) == word
            assert box.state == "running"
    assert box.state == "destroyed"
    assert used(cluster) == 0


@pytest.mark.full
def test_twenty_freezes_straight_after_a_command_lose_no_write(fleet):
    with fleet.sandbox(**SMALL) as box:
        for n in range(20):
            assert box.exec(f"echo {n} >> log; wc -l < log").stdout == b"%d\n" % (n + 1)
            box.freeze()
        assert box.read("log").split() == [b"%d" % n for n in range(20)]


def test_a_freeze_under_a_flood_of_output_loses_and_doubles_nothing(fleet):
    lines = 400_000
    with fleet.sandbox(**SMALL) as box, ThreadPoolExecutor() as pool:
        # The flood cannot end before the freezes do.
        command = f"n=0; while [ $n -lt 1 -o ! -e enough ]; do seq {lines}; n=$((n + 1)); done; echo $n >&2"
        flood, digest, size = box.spawn(command), hashlib.sha256(), [0]
        flowing, rounds = threading.Event(), []

        def follow():
            for chunk in flood.logs(follow=True):
                flowing.set()
                if chunk.stream == "stdout":
                    digest.update(chunk.data)
                    size[0] += len(chunk.data)
                else:
                    rounds.append(chunk.data)

        following = pool.submit(follow)
        for _ in range(2):
            assert flowing.wait(scaled(120))
            box.freeze()
            flowing.clear()
        box.write("enough", b"")
        following.result(scaled(300))
    expected = b"".join(b"%d\n" % (n + 1) for n in range(lines)) * int(b"".join(rounds))
    assert (size[0], digest.hexdigest()) == (len(expected), hashlib.sha256(expected).hexdigest())


def test_an_idle_sandbox_freezes_but_not_while_a_command_runs(fleet):
    with fleet.sandbox(idle_timeout=0.2, **SMALL) as box:
        waiter = box.spawn("until [ -e go ]; do sleep 0.1; done")
        before = box.status().snapshot
        with fleet.sandbox(idle_timeout=1, **SMALL) as later:
            wait_until(lambda: later.state == "frozen", "a sandbox with a longer timeout to freeze", 120)
        assert (box.state, box.status().snapshot) == ("running", before)
        box.write("go", b"")
        assert waiter.wait().exit_code == 0
        wait_until(lambda: box.state == "frozen", "the idle sandbox to freeze", 120)
        assert box.exec("ls").stdout == b"go\n"


@pytest.mark.full
def test_calls_that_race_with_an_automatic_freeze_succeed_once(fleet):
    with fleet.sandbox(idle_timeout=0.01, **SMALL) as box, ThreadPoolExecutor() as pool:
        snapshots, calls = {None}, 0
        while len(snapshots) <= 6:
            calls += 1
            assert calls < 2000, "it never froze"
            results = pool.map(box.exec, [f"echo {calls} >> {name}" for name in "ab"])
            assert [result.exit_code for result in results] == [0, 0]
            snapshots.add(box.status().snapshot)
            time.sleep(0.04 * (calls % 10))  # so that the next calls meet a freeze at each of its steps
        for name in "ab":
            assert box.read(name).split() == [b"%d" % (n + 1) for n in range(calls)]


@pytest.mark.full
def test_forks_three_deep_keep_their_processes_and_get_their_own_disk_entropy_and_name(fleet):
    with fleet.sandbox(env={"KEPT": "yes"}, **SMALL) as parent:
        counter = parent.spawn(COUNT)
        word, family = counts_on(counter), [parent]
        try:
            for generation, count in enumerate([2, 1, 1]):
                family[-1].exec(f"echo {generation} >> lineage")
                family += family[-1].fork(count)
            assert [box.read("lineage") for box in family] == [b"0\n", b"0\n", b"0\n1\n", *[b"0\n1\n2\n"] * 2]
            for box in family:
                assert counts_on(box.process(counter.id)) == word
            for own in ("head -c 16 /dev/urandom", "hostname", "cat /etc/machine-id"):
                assert len({box.exec(own).stdout for box in family}) == len(family), own
            assert family[-1].exec("echo $KEPT").stdout == b"yes\n"
            assert counted(counter)[0] == word
        finally:
            for box in family[1:]:
                box.destroy()


def test_children_that_find_no_room_are_born_frozen(cluster):
    with (
        cluster.client(token=cluster.add_tenant("small", max_cpus=2)) as fleet,
        fleet.sandbox(**SMALL) as box,
    ):
        word = counts_on(counter := box.spawn(COUNT))
        children = box.fork(8)
        states = [child.state for child in children]
        assert (states.count("frozen") >= 7, set(states) <= {"running", "frozen"}) == (True, True)
        for child in children[:-1]:
            child.destroy()
        with children[-1] as last:
            assert counts_on(last.process(counter.id)) == word
            assert last.exec("hostname").stdout != box.exec("hostname").stdout


def test_a_fork_that_cannot_make_every_child_leaves_none(cluster):
    with (
        cluster.client(token=cluster.add_tenant("tiny", max_cpus=1, max_queued=2)) as fleet,
        fleet.sandbox(**SMALL) as box,
    ):
        with pytest.raises(QuotaExceeded):
            box.fork(3)
        assert [each.id for each in fleet.sandboxes() if each.state != "destroyed"] == [box.id]


def test_a_command_runs_though_its_sandbox_is_frozen_in_a_loop(fleet):
    with fleet.sandbox(**SMALL) as box, ThreadPoolExecutor() as pool:
        box.freeze()
        running, freezes = pool.submit(box.exec, "sleep 1; echo done"), set()
        while not running.done():
            freezes.add(box.freeze().snapshot)
            assert len(freezes) < 20, "the command gets no time"
        assert running.result().stdout == b"done\n"


@pytest.mark.full
def test_a_sandbox_with_no_lifetime_is_kept_while_it_is_used_and_no_longer(tmp_path):
    keep = scaled(8)
    with Cluster(tmp_path) as cluster:
        cluster.add_server(keep_sandboxes=keep)
        cluster.add_worker()
        with cluster.client() as fleet:
            assert fleet.run("true", **SMALL).state == "succeeded"  # so that no boot takes its time
            box = fleet.sandbox(idle_timeout=0, **SMALL)
            first = box.status()
            assert first.keep_unused == keep
            while (box.status().expires_at - first.expires_at).total_seconds() < 1.5 * keep:
                assert box.exec("sleep 0.5").exit_code == 0
            wait_until(lambda: box.state == "destroyed", "it to be destroyed", 120)
            assert box.status().reason == "it was not used for too long"


def test_a_sandbox_ends_with_its_lifetime_unless_that_is_extended(fleet):
    with fleet.sandbox(lifetime="1h", **SMALL) as box:
        before = box.status().expires_at
        box.extend("2h")
        assert (box.status().expires_at - before).total_seconds() >= 3600
        unlimited = box.extend(None)
        assert (unlimited.keep_unused, (unlimited.expires_at - before).days) == (30 * 86400, 29)
        box.extend(0.1)
        wait_until(lambda: box.state == "destroyed", "its lifetime to end")
        with pytest.raises(Conflict, match="its lifetime ended"):
            box.exec("true")


def test_a_fork_counts_its_own_snapshot_against_the_quota(cluster):
    token = cluster.add_tenant("forker", max_snapshot_size="1M")
    with cluster.client(token=token) as fleet, fleet.sandbox(**SMALL) as box:
        box.write("a", os.urandom(2 << 20))
        assert fleet.tenant("forker").snapshot_bytes == 0
        with pytest.raises(Forbidden, match="fill its quota of 1M"):
            box.fork(2)
        assert fleet.tenant("forker").snapshot_bytes > 2 << 20
        assert [each.id for each in fleet.sandboxes()] == [box.id]
        with pytest.raises(Forbidden, match="fill its quota of 1M"):
            box.snapshot()


def test_snapshots_count_against_a_quota_expire_and_are_collected(cluster):
    with cluster.client(token=cluster.add_tenant("thrifty", max_snapshots=2)) as fleet:
        with fleet.sandbox(**SMALL) as box:
            box.write("a", b"first")
            first, brief = box.snapshot(), box.snapshot(expires=0.1)
            assert [snapshot.id for snapshot in fleet.snapshots()] == [brief.id, first.id]
            with pytest.raises(Forbidden, match="2 snapshots of its quota"):
                box.snapshot()
            box.write("a", b"second")
            box.freeze()  # a quota never costs work
        wait_until(lambda: [snapshot.id for snapshot in fleet.snapshots()] == [first.id], "an expiry")
        assert fleet.run("cat a", from_=first.id).stdout == b"first"
        with cluster.client() as stranger, pytest.raises(NotFound):
            stranger.run("cat a", from_=first.id)
        fleet.remove_snapshot(first.id)
        with pytest.raises(NotFound):
            fleet.run("true", from_=first.id)
        wait_until(
            lambda: cluster.call("GET", "/v1/tenants/thrifty")["snapshot_bytes"] == 0, "its collection"
        )

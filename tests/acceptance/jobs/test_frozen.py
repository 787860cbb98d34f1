import pytest

from sandfleet import InvalidRequest
from tests.support.cluster import SMALL, Cluster, wait_for_output
from tests.support.counter import COUNT, counts_on
from tests.support.faults import logged
from tests.support.processes import scaled, wait_until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("frozen"), preempt_guard=0) as cluster:
        cluster.add_server()
        cluster.add_worker(slots=1)
        yield cluster


@pytest.fixture
def fleet(cluster):
    with cluster.client() as client:
        yield client


def test_stages_chain_through_frozen_vms_with_their_files_and_daemons(fleet):
    daemon = "(n=41; until [ -e ask ]; do sleep 0.1; done; echo $((n + 1)) > answer) > /dev/null 2>&1 &"
    set_up = fleet.submit(f"echo one > log; {daemon}", after="freeze", artifacts=["log"], **SMALL)
    build = fleet.submit("echo two >> log", from_=set_up.id, after="freeze")
    ask = "touch ask; until [ -s answer ]; do sleep 0.1; done; cat log answer; echo mine >> log"
    fanned = [fleet.submit(ask, from_=build.id) for _ in range(2)]
    for result in (job.wait() for job in fanned):
        assert (result.stdout, result.template, result.memory) == (b"one\ntwo\n42\n", "base@1", 128)
        assert (result.start, result.snapshot) == ("restore", None)
    assert fleet.run("cat log", from_=set_up.wait().snapshot).stdout == b"one\n"
    booted = fleet.run("cat log; pgrep sleep", from_=build.id, disk_only=True)
    assert (booted.stdout, booted.start) == (b"one\ntwo\n", "boot")


def test_a_size_that_conflicts_with_the_inherited_one_is_refused(fleet):
    parent = fleet.submit("true", **SMALL)
    with pytest.raises(InvalidRequest, match="has 128M, not 512M"):
        fleet.submit("true", from_=parent.id, memory="512M")
    with pytest.raises(InvalidRequest, match="has base@1, not code"):
        fleet.submit("true", from_=parent.id, template="code")


def test_freeze_on_failure_keeps_the_last_try_as_it_was(fleet):
    command = "echo $SANDFLEET_ATTEMPT > try; exit 3"
    failed = fleet.run(command, after="freeze-on-failure", retries=1, env={"A": "1"}, cwd="/app", **SMALL)
    assert (failed.state, failed.exit_code, failed.attempts) == ("failed", 3, 2)
    assert [snapshot.id for snapshot in fleet.snapshots() if snapshot.source == failed.id] == [
        failed.snapshot
    ]
    with fleet.sandbox(from_=failed.id) as box:
        assert box.exec("cat try; pwd; echo $A").stdout == b"2\n/app\n1\n"


def test_a_stage_after_a_failed_parent_is_cancelled_unless_it_asks_to_run(fleet):
    parent = fleet.submit("echo half > built; exit 2", after="freeze", **SMALL)
    stage, report = (fleet.submit("cat built", from_=parent.id, when=when) for when in (None, "failure"))
    assert (stage.wait().state, stage.wait().attempts) == ("cancelled", 0)
    assert f"job {parent.id}, which it starts from, failed" in stage.wait().reason
    assert report.wait().stdout == b"half\n"


def test_dependants_of_a_job_that_froze_nothing_are_cancelled_with_that_reason(fleet):
    parent = fleet.submit("true", after="freeze-on-failure", **SMALL)
    result = fleet.run("true", from_=parent.id)
    assert (result.state, result.attempts) == ("cancelled", 0)
    assert result.reason == f"job {parent.id}, which it starts from, ended with nothing frozen"
    assert parent.wait().snapshot is None


def test_a_preempted_job_has_every_line_exactly_once_and_reads_all_its_input(fleet):
    # More input than the guest takes ahead, and more output than one segment of the log.
    lines = [b"%0400d\n" % n for n in range(3000)]
    in_bursts = "for n in 1 2 3 4 5 6; do dd bs=401 count=500 iflag=fullblock 2>/dev/null; sleep 1; done"
    low = fleet.submit(in_bursts, stdin=b"".join(lines), priority="low", **SMALL)
    live = low.logs(follow=True)
    seen = [next(live).data]
    for _ in range(2):
        wait_until(lambda: low.status().state == "running", "the low job to run", 120)
        assert fleet.run("echo urgent", priority="high", **SMALL).stdout == b"urgent\n"
    seen += [chunk.data for chunk in live]
    result = low.wait()
    assert (result.state, result.attempts, result.suspensions) == ("succeeded", 1, 2)
    assert result.stdout == b"".join(seen) == b"".join(lines)
    assert result.stdout_size == len(result.stdout)


@pytest.mark.full
def test_the_wait_of_a_suspended_job_is_not_charged_to_its_timeout_and_the_rest_still_is(fleet):
    timeout = scaled(6)
    low = fleet.submit(
        "echo started; while :; do echo more; sleep 0.2; done", priority=0, timeout=timeout, **SMALL
    )
    wait_for_output(low, b"started")
    urgent = fleet.submit(f"echo in; sleep {timeout}", **SMALL)
    wait_for_output(urgent, b"in")
    wait_until(lambda: "waiting for a worker" in low.status().waiting, "the snapshot to be stored", 120)
    assert low.status().state == "suspended"
    before = b"".join(chunk.data for chunk in low.logs())
    result = low.wait()
    assert (result.state, result.attempts, result.suspensions) == ("timed_out", 1, 1)
    assert result.stdout.count(b"more") > before.count(b"more") + 1


def test_a_suspended_job_resumes_though_its_snapshot_cannot_be_fetched_at_first(cluster, fleet):
    low = fleet.submit(COUNT, priority=0, max_faults=0, **SMALL)
    word, worker = counts_on(low), cluster.workers[0]
    parts = cluster.folder / "objects/parts"
    with fleet.sandbox(**SMALL):
        wait_until(lambda: "waiting for a worker" in low.status().waiting, "the snapshot to be stored", 120)
        for part in (worker.home / "worker/machines/parts").iterdir():
            part.unlink()
        away = parts.rename(parts.with_name("away"))
    try:
        wait_until(lambda: logged(worker, "attempt ended", job=low.id, state="fault"), "a fetch to fail", 120)
    finally:
        away.rename(parts)
    assert (counts_on(low), low.status().attempts) == (word, 1)
    low.cancel()
    low.wait()


def test_a_suspended_job_can_be_cancelled_and_one_that_is_not_preemptible_is_never_suspended(fleet):
    low = fleet.submit("echo started; sleep 600", priority="low", **SMALL)
    wait_for_output(low, b"started")
    steady = fleet.submit("echo started; sleep 2", priority=20, **SMALL)
    wait_for_output(steady, b"started")
    low.cancel()
    urgent = fleet.run("true", priority="high", **SMALL)
    assert (low.wait().state, low.wait().stdout) == ("cancelled", b"started\n")
    assert steady.wait().suspensions == 0
    assert steady.wait().finished_at <= urgent.started_at


def test_a_batch_stops_keeping_vms_at_its_quota_and_keeps_its_results(cluster):
    with cluster.client(token=cluster.add_tenant("thrifty", max_snapshot_size="1M")) as fleet:
        blocker = fleet.submit("sleep 600", **SMALL)  # so that both are accepted within the quota
        first, second = [
            fleet.submit("head -c 2000000 /dev/urandom > a; exit 3", after="freeze", **SMALL)
            for _ in range(2)
        ]
        blocker.cancel()
        assert first.wait().snapshot
        last = second.wait()
        assert (last.exit_code, last.attempts, last.snapshot) == (3, 1, None)
        assert "its VM was not kept: the snapshots of tenant thrifty fill its quota of 1M" in last.reason


def test_an_urgent_sandbox_preempts_a_job(fleet):
    job = fleet.submit("echo started; sleep 600", priority="low", **SMALL)
    wait_for_output(job, b"started")
    with fleet.sandbox(priority="high", **SMALL) as box:
        assert (box.exec("echo hi").stdout, job.status().state) == (b"hi\n", "suspended")
    job.cancel()
    job.wait()

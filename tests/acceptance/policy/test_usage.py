"""Usage on real VMs and S3, through a killed worker, a freeze and the removal of what ran."""

import os
import signal
import time
from pathlib import Path

import pytest

from sandfleet import NotFound
from tests.support.cluster import SMALL, Cluster, wait_for_output
from tests.support.internet import GREETING
from tests.support.processes import scaled, wait_until
from tests.support.s3 import S3Server

pytestmark = pytest.mark.full

# Two seconds of work, by the clock of the guest.
BURN = "timeout 2 sh -c 'while :; do :; done'"
MEASURES = ("cpu_seconds", "memory_gib_seconds", "stored_bytes", "sent_bytes", "received_bytes", "runs")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, internet):
    settings = {"usage_every": 0.5, "retention_every": 1, "lease": scaled(6), "quarantine_after": 0}
    with (
        S3Server(tmp_path_factory.mktemp("s3")) as s3,
        Cluster(tmp_path_factory.mktemp("usage"), s3=s3, **internet.settings, **settings) as cluster,
    ):
        cluster.add_server()
        cluster.add_worker(slots=8, memory="4G")
        yield cluster


def by_label(fleet):
    rows = fleet.usage(by="label:customer").rows
    return {row.key: {name: getattr(row, name) for name in MEASURES} for row in rows if row.key}


def measures(*statuses):
    return pytest.approx({name: sum(each.usage[name] for each in statuses) for name in MEASURES})


def host_cpu(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def echoing(internet, size):
    port = internet.echo.port
    return f"head -c {size} /dev/zero | nc a.test {port} | wc -c", {"allow": [f"a.test:{port}"]}


def test_three_attempts_count_though_a_worker_is_killed_and_the_job_removed(cluster, fleet, internet):
    echo, network = echoing(internet, 100_000)
    ending = "case $SANDFLEET_ATTEMPT in 1) exit 1;; 2) echo stuck; sleep 999;; esac"
    began, labels = time.monotonic(), {"customer": "a"}
    job = fleet.submit(f"{echo}; {BURN}; {ending}", retries=1, network=network, labels=labels, **SMALL)
    wait_for_output(job, b"stuck", 300)
    seen = job.status().usage["memory_gib_seconds"]
    wait_until(lambda: job.status().usage["memory_gib_seconds"] > seen + 1 / 8, "reports after the work")
    (worker := cluster.workers[0]).signal(signal.SIGKILL)
    worker.wait()
    two = job.status().usage
    worker.start()
    result = job.wait(scaled(300))

    assert [each.outcome for each in result.history] == ["failed", "fault", "succeeded"]
    used = result.usage
    assert (used["runs"], used["sent_bytes"]) == (3, 300_000)
    assert used["received_bytes"] == 3 * (100_000 + len(GREETING))
    assert min(two["cpu_seconds"] / 2, used["cpu_seconds"] - two["cpu_seconds"]) > 0.2
    assert 6 / 8 < used["memory_gib_seconds"] < (time.monotonic() - began) / 8
    assert by_label(fleet) == {"a": measures(result)}

    wait_until(lambda: fleet.usage().total.stored_gib_days > 0, "its log to count by time")
    job.remove()
    with pytest.raises(NotFound):
        job.status()
    assert by_label(fleet) == {"a": measures(result)}


def test_a_sandbox_counts_while_it_runs_and_not_while_it_is_frozen(cluster, fleet, internet):
    echo, network = echoing(internet, 50_000)
    others = cluster.workers[0].vms()
    with fleet.sandbox(network=network, labels={"customer": "b"}, **SMALL) as box:
        [vmm] = cluster.workers[0].vms() - others
        at_start = host_cpu(vmm)
        box.exec(f"{echo}; {BURN}")
        at_least = host_cpu(vmm) - at_start - 0.02
        wait_until(lambda: by_label(fleet)["b"]["cpu_seconds"] >= at_least, "its CPU time to be reported")
        assert by_label(fleet)["b"]["cpu_seconds"] < host_cpu(vmm)  # which has that of its start too

        box.freeze()
        frozen, kept = box.status(), fleet.usage().total.stored_gib_days
        assert (frozen.usage["sent_bytes"], frozen.usage["stored_bytes"] > 100_000) == (50_000, True)
        wait_until(lambda: fleet.usage().total.stored_gib_days > kept, "its snapshot to count by time")
        assert by_label(fleet) == {"b": measures(frozen)}

        box.exec(echo)
        [child] = box.fork(1)
        snapshot = box.snapshot()
        child.exec(echo)
        child.destroy()
        box.exec(echo)
        box.reset(snapshot.id)  # which takes the run's token away before its last report
    wait_until(lambda: box.status().state == child.status().state == "destroyed", "both to end")
    assert (box.status().usage["runs"], box.status().usage["sent_bytes"]) == (3, 150_000)
    assert (child.status().usage["runs"], child.status().usage["sent_bytes"]) == (1, 50_000)
    assert by_label(fleet) == {"b": measures(box.status(), child.status())}


def test_builds_graders_and_cancelled_jobs_count_and_all_groupings_agree(fleet, internet):
    echo, network = echoing(internet, 10_000)
    size = {"memory": "256M", "disk": "512M"}
    build = fleet.build_template(
        "app", base="base", run=[echo, f"{echo} > /two"], network=network, labels={"customer": "c"}, **size
    ).wait(scaled(600))
    assert (build.state, build.usage["sent_bytes"]) == ("succeeded", 20_000), build.reason
    assert min(build.usage["cpu_seconds"], build.usage["stored_bytes"]) > 0

    graded = fleet.run("true", grade={"command": "true"}, labels={"customer": "d"}, **SMALL)
    assert graded.grade.usage["cpu_seconds"] > 0
    job = fleet.submit(f"{echo}; sleep 999", network=network, labels={"customer": "e"}, **SMALL)
    wait_for_output(job, b"100")
    job.cancel()
    cancelled = job.wait()
    assert (cancelled.state, cancelled.usage["sent_bytes"]) == ("cancelled", 10_000)

    assert by_label(fleet) == {
        "c": measures(build),
        "d": measures(graded, graded.grade),
        "e": measures(cancelled),
    }
    assert {row.key: row.runs for row in fleet.usage(by="template").rows if row.key} == {"app": 1, "base": 3}
    for by in ("day", "template", "tenant", "label:customer", "label:other"):
        rows = fleet.usage(by=by).rows
        sums = {name: sum(getattr(row, name) for row in rows) for name in MEASURES}
        assert sums == measures(build, graded, graded.grade, cancelled)

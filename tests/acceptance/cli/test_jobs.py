"""The commands that act on a submitted job."""

import json

from tests.support.cluster import SMALL_FLAGS
from tests.support.embedded import assert_one_message, running


def submit(embedded, *arguments):
    return embedded.cli("submit", *SMALL_FLAGS, *arguments, check=True).stdout.decode().strip()


def test_a_submitted_job_is_found_by_wait_logs_show_and_jobs(embedded):
    job_id = submit(embedded, "-l", "found=yes", "-c", r"printf 'out\377'; echo err >&2; exit 3")
    waited, logs = embedded.cli("wait", job_id), embedded.cli("logs", job_id)
    assert (waited.returncode, waited.stdout) == (3, b"failed\n")
    assert (logs.returncode, logs.stdout, logs.stderr) == (0, b"out\xff", b"err\n")
    shown = [line.split() for line in embedded.cli("show", job_id).stdout.decode().splitlines()]
    assert ["exit", "code", "3"] in shown
    _, row = embedded.cli("jobs", "--state", "failed", "-l", "found=yes").stdout.decode().splitlines()
    assert row.split()[:3] == [job_id, "failed", "3"]


def test_following_or_waiting_leaves_a_job_running_until_it_is_cancelled(embedded):
    job_id = submit(embedded, "-c", "echo live; sleep 6000")
    with running(embedded, "logs", "-f", job_id) as follower:
        assert follower.stdout.readline() == b"live\n"
        assert embedded.cli("wait", job_id, "--timeout", "0.1").returncode == 124
        assert_one_message(embedded.cli("artifacts", job_id), "is still running")
        assert embedded.json("cancel", job_id)["state"] == "cancelled"
        assert follower.wait() == 0


def test_doctor_finds_nothing_wrong_with_a_host_that_runs_jobs(embedded):
    report = json.loads(embedded.cli("doctor", "--json", check=True).stdout)
    assert report["ok"]
    assert {"name": "fleet", "status": "ok", "detail": "embedded, up"} in report["checks"]

"""Exit 0 means that the work was done and delivered."""

import json
import os
import resource
import subprocess
from xml.etree import ElementTree

import pytest

from sandfleet import AsyncClient, Undelivered
from tests.support.cluster import SANDFLEET, SMALL, SMALL_FLAGS, Embedded
from tests.support.embedded import notices
from tests.support.processes import wait_until

MIB = 2**20  # the `max_log` of the shared fleet


def into(file, embedded, *arguments, env=(), **options):
    """As `sandfleet ... > file`."""
    with open(file, "wb") as stdout:
        streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": subprocess.PIPE}
        return subprocess.run([*SANDFLEET, *arguments], env=embedded.env | dict(env), **streams, **options)


async def test_a_missing_artifact_fails_every_way_to_fetch_it_after_the_rest_is_written(embedded, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "report.txt").write_text("old")
    flags = ["--artifact", "report.txt", "--artifact", "kept", "--artifact", "*.xml", "--out", out]
    done = embedded.cli("run", *SMALL_FLAGS, *flags, "--json", "touch", "kept")
    result, says = json.loads(done.stdout), "the artifact report.txt is missing: nothing matches this pattern"
    assert (done.returncode, result["state"], result["undelivered"]) == (125, "succeeded", [says])
    assert notices(done).count(f"sandfleet: {says}") == 1
    assert sorted(os.listdir(out)) == ["kept", "report.txt"]

    assert embedded.cli("wait", result["id"]).returncode == 125
    fetched = embedded.cli("artifacts", result["id"], "--out", tmp_path / "again")
    assert (fetched.returncode, fetched.stdout) == (125, f"{tmp_path}/again/kept\n".encode())
    async with embedded.client(AsyncClient) as fleet:
        with pytest.raises(Undelivered) as caught:
            await fleet.job(result["id"]).download(tmp_path / "sdk")
    assert (caught.value.undelivered, caught.value.written) == ([says], [tmp_path / "sdk/kept"])


def test_a_failed_command_keeps_its_code_whatever_is_not_delivered(embedded, tmp_path):
    (tmp_path / "blocked").mkdir()
    flags = ["--artifact", "absent", "--artifact", "blocked", "--out", tmp_path]
    done = embedded.cli("run", *SMALL_FLAGS, *flags, "-c", "touch blocked; head -c 2000000 /dev/zero; exit 3")
    assert done.returncode == 3
    for cause in ("absent is missing", "cannot write the artifact 'blocked'", "cut off at the log limit"):
        assert cause in done.stderr.decode()


def test_an_artifact_withheld_for_a_secret_or_past_a_limit_is_a_failure(embedded, sdk, tmp_path):
    sdk.set_secret("DELIVERY_KEY", "a value that must stay inside")
    try:
        flags = ["--secret", "DELIVERY_KEY", "--artifact", "d", "--out", tmp_path]
        script = 'mkdir d; echo "$DELIVERY_KEY" > d/key; truncate -s 5G d/huge; touch d/plain'
        done = embedded.cli("run", *SMALL_FLAGS, *flags, "-c", script)
    finally:
        sdk.remove_secret("DELIVERY_KEY")
    assert (done.returncode, os.listdir(tmp_path / "d")) == (125, ["plain"])
    huge, key = notices(done)
    assert ("d/huge is missing" in huge, "past the size limit" in huge) == (True, True)
    assert "d/key is missing: withheld" in key


def test_output_past_the_log_limit_is_a_failure_that_says_what_to_do(embedded, sdk, tmp_path):
    flags = [*SMALL_FLAGS, "--id-file", tmp_path / "id"]
    done = into(tmp_path / "f", embedded, "run", *flags, "head", "-c", "3000000", "/dev/zero")
    assert (done.returncode, (tmp_path / "f").stat().st_size) == (125, MIB)
    assert all(word in notices(done)[-1] for word in ("log limit", "artifact", "max_log"))
    job = sdk.job((tmp_path / "id").read_text().strip())
    assert [embedded.cli("logs", job.id, *flags).returncode for flags in ([], ["--json"])] == [125, 125]
    assert [f"sandfleet: {line}" for line in job.wait().undelivered] == notices(done)[-1:]


def test_after_a_retry_a_file_holds_the_last_attempt_and_a_pipe_that_got_both_fails(embedded, tmp_path):
    flags = [*SMALL_FLAGS, "--retries", "1", "-c", "echo try $SANDFLEET_ATTEMPT; test $SANDFLEET_ATTEMPT = 2"]
    done = into(tmp_path / "f", embedded, "run", *flags)
    assert (done.returncode, (tmp_path / "f").read_text()) == (0, "try 2\n")
    piped = embedded.cli("run", *flags)
    assert (piped.returncode, piped.stdout, "earlier attempt" in notices(piped)[-1]) == (
        125,
        b"try 1\ntry 2\n",
        True,
    )


def test_a_write_that_fails_or_takes_only_a_part_is_a_failure(embedded, sdk, tmp_path):
    job = sdk.run("printf 0123456789", **SMALL)
    full = into("/dev/full", embedded, "logs", job.id)
    assert (full.returncode, notices(full)) == (125, ["sandfleet: No space left on device"])

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4, 4))

    env = {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    part = into(tmp_path / "f", embedded, "logs", job.id, env=env, preexec_fn=small_disk)
    assert (part.returncode, notices(part)) == (125, ["sandfleet: File too large"])


def as_the_first_release_wrote_it(path):
    results = [json.loads(line) for line in path.read_text().splitlines()]
    for result in results:
        del result["undelivered"]
        for skipped in result["skipped_artifacts"]:
            del skipped["missing"]
    path.write_text("".join(f"{json.dumps(result)}\n" for result in results))


def test_a_batch_does_not_count_a_job_without_its_artifact_as_passed(embedded, tmp_path):
    (tmp_path / "jobs").write_text('{"command": "touch report"}\n{"command": "true"}\n')
    flags = ["--out", "results", "--junit", "junit", "--artifact", "report", "--json", *SMALL_FLAGS]
    for reused in (0, 2):
        done = embedded.cli("batch", "jobs", *flags, cwd=tmp_path)
        summary = json.loads(done.stdout)
        assert (done.returncode, summary["undelivered"], summary["reused"]) == (125, 1, reused)
        assert summary["pass_at"] == {"1": 0.5}
        suite = ElementTree.parse(tmp_path / "junit").find("testsuite")
        assert (suite.get("errors"), suite.get("skipped")) == ("1", "0")
        assert [len(case.findall("error")) for case in suite] == [0, 1]
        assert "report is missing" in suite[1].find("error").get("message")
        if not reused:
            as_the_first_release_wrote_it(tmp_path / "results")

    listings = [embedded.cli("jobs", "--batch", summary["batch"], "--limit", limit) for limit in (1, 2)]
    assert [len(done.stdout.splitlines()) for done in listings] == [2, 3]
    assert [b"only the newest" in done.stderr for done in listings] == [True, False]


def test_a_sandbox_names_dropped_output_and_makes_no_link_out_of_the_folder(embedded, sdk, tmp_path):
    with sdk.sandbox(**SMALL) as box:
        unread = box.spawn("head -c 3000000 /dev/zero")
        wait_until(lambda: not unread.status().running, "the command to end")
        done = embedded.cli("sandbox", "logs", box.id, unread.id)
        assert (done.returncode, b"dropped" in done.stderr, len(unread.wait().undelivered)) == (125, True, 1)

        box.exec("mkdir d; cd d; touch file; ln -s file inside; ln -s /etc outside; ln -s outside/passwd via")
        done = embedded.cli("sandbox", "cp", f"{box.id}:d", tmp_path / "safe", check=True)
        assert (sorted(os.listdir(tmp_path / "safe")), len(notices(done))) == (["file", "inside"], 2)
        box.download("d", tmp_path / "all", outside_links=True)
        assert os.readlink(tmp_path / "all/outside") == "/etc"


@pytest.mark.full
def test_a_stage_whose_vm_is_not_kept_is_a_failure(tmp_path):
    with Embedded(tmp_path, share_bases=True, pool_size=0) as fleet:
        fleet.cli("up", "--slots", "1", check=True)
        blocker = fleet.json("submit", *SMALL_FLAGS, "-c", "sleep 600")["id"]  # until the quota has shrunk
        stage = fleet.json("submit", *SMALL_FLAGS, "--after", "freeze", "-c", "true")["id"]
        fleet.cli("tenant", "set", "default", "--max-snapshots", "0", check=True)
        fleet.cli("cancel", blocker, check=True)
        done = fleet.cli("wait", stage, "--json")
    (lacks,) = json.loads(done.stdout)["undelivered"]
    assert (done.returncode, lacks.startswith("its VM was not kept: ")) == (125, True)

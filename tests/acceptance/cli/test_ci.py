"""`sandfleet run` as a stage of a pipeline."""

import json
import os
import signal

import pytest
import yaml

from tests.support.checkouts import git, repository, write
from tests.support.cluster import SMALL_FLAGS
from tests.support.embedded import assert_one_message, running
from tests.support.github import commands_in
from tests.support.guides import CHECKOUT, blocks, run_guide, run_script

WAITS = "echo $SANDFLEET_JOB_ID; sleep 6000"
PROJECT = {
    ".gitignore": "out/\n",
    "test_it.py": "import unittest\nclass It(unittest.TestCase):\n    def test_it(self): pass\n",
}


@pytest.mark.full
def test_the_guide_runs(embedded, tmp_path):
    done = run_guide("docs/guides/ci.md", env=embedded.env, cwd=repository(tmp_path, PROJECT))
    assert (done.stdout, "Ran 1 test" in done.stderr) == ("OK\n", True)


@pytest.mark.full
def test_the_scripts_of_the_gitlab_example_run_each_in_a_folder_of_its_own(embedded, tmp_path):
    pipeline = yaml.safe_load((CHECKOUT / "examples/ci/gitlab.yml").read_text())
    files = {"requirements.txt": "", "pipeline.yaml": blocks("docs/guides/ci.md", "yaml")[0]}
    env = embedded.env | {"CI": "true", "GROUP": "acme/app/main"}
    for name in pipeline["stages"]:
        if pipeline[name].get("variables", {}).get("GIT_STRATEGY") != "none":
            repository(tmp_path / name, PROJECT | files)
        else:
            write(tmp_path / name, {"build.id": (tmp_path / "build/build.id").read_text()})
        script = "\n".join(pipeline["default"]["before_script"] + pipeline[name]["script"])
        run_script(script, env=env, cwd=tmp_path / name)
        assert all((tmp_path / name / path).exists() for path in pipeline[name]["artifacts"]["paths"])
    for report in ("test/out/report.txt", "pipeline/out/test/report.txt"):
        assert "Ran 1 test" in (tmp_path / report).read_text()


def test_a_merge_request_from_a_fork_cannot_write_a_volume(embedded, tmp_path):
    fork = {"CI_MERGE_REQUEST_IID": "3", "CI_MERGE_REQUEST_PROJECT_ID": "1"}
    fork["CI_MERGE_REQUEST_SOURCE_PROJECT_ID"] = "2"
    for command in ("submit --volume v:/v true", "sandbox create --volume v:/v", "volume cp . v:"):
        done = run_script(f"sandfleet {command}", env=embedded.env | fork, cwd=tmp_path, check=False)
        assert (done.returncode, "cannot write the volume v" in done.stderr) == (125, True), done.stderr


def test_a_checkout_arrives_as_make_needs_it_and_a_fresh_clone_is_not_sent_again(embedded, tmp_path):
    sources = {f"src/{n}": str(n) * 100_000 for n in range(10, 30)}
    first = repository(tmp_path / "first", sources | {".gitignore": ".env\n"})
    write(first, {".env": "TOKEN=1"})
    git(tmp_path, "clone", first, "second")

    def stage(folder, *flags):
        done = embedded.cli("run", "--checkout", ".", *flags, cwd=folder, check=True)
        return done.stdout.decode().split()

    def uploads():
        return {path for path in embedded.home.rglob("*") if "uploads" in path.parts and path.is_file()}

    before, id_file = uploads(), tmp_path / "id"
    build = "ls -A; stat -c %y src/* | sort -u | wc -l; find src -type f -mmin -30 | wc -l; touch built"
    found = stage(first, *SMALL_FLAGS, "--after", "freeze", "--id-file", id_file, "-c", build)
    assert found == [".gitignore", "src", "1", "20"]
    sent = uploads()
    assert len(sent - before) > 1

    outdated = "for file in src/*; do [ built -nt $file ] || [ ! $file -nt built ] || echo $file; done"
    later = "--from", id_file.read_text().strip(), "-c", outdated
    assert (stage(tmp_path / "second", *later), uploads()) == ([], sent)
    write(tmp_path / "second", {"src/20": "21" * 100_000})
    assert (stage(tmp_path / "second", *later), len(uploads() - sent)) == (["src/20"], 1)


def test_a_job_file_can_make_a_checkout_read_only(embedded, tmp_path):
    repository(tmp_path, {f"src/{n}": str(n) * 100_000 for n in range(10, 30)})
    write(tmp_path, {"job.yaml": "inputs: [{source: ., path: code, checkout: yes, read_only: yes}]"})
    script = "ls code/src | wc -l; touch code/new"
    done = embedded.cli("run", *SMALL_FLAGS, "-f", tmp_path / "job.yaml", "-c", script)
    assert (done.stdout, b"Read-only" in done.stderr) == (b"20\n", True)


def test_a_stage_that_is_refused_hands_on_no_old_id(embedded, tmp_path):
    write(tmp_path, {"id": "job_old"})
    done = embedded.cli("run", "--id-file", tmp_path / "id", "--memory", "1M", "true")
    assert_one_message(done, "too small")
    assert (tmp_path / "id").read_text() == ""


@pytest.mark.parametrize("time", ["soon", "0", "2d"])
def test_a_wrong_tether_is_refused(embedded, time):
    assert_one_message(embedded.cli("run", "--tether", time, "true"), "--tether")


def test_a_volley_of_signals_with_nobody_reading_still_cancels(embedded, sdk):
    with running(embedded, "run", *SMALL_FLAGS, "-c", WAITS) as process:
        job = sdk.job(process.stdout.readline().decode().strip())
        process.stdout.close()
        process.stderr.close()
        for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGINT):
            os.kill(process.pid, number)
        process.wait()
    assert job.wait(timeout=60).state == "cancelled"


def test_a_tethered_job_is_cancelled_after_sigkill(embedded, sdk):
    with running(embedded, "run", *SMALL_FLAGS, "--tether", "1s", "-c", f"sleep 2; {WAITS}") as process:
        job = sdk.job(process.stdout.readline().decode().strip())
        assert job.status().state == "running"
        process.kill()
    result = job.wait(timeout=60)
    assert (result.state, result.reason) == ("cancelled", "the client that ran it has gone")


def test_under_github_no_command_prints_a_workflow_command(embedded, tmp_path):
    hostile = "::error::a\n  ::add-mask::b\nc ##[error]d\n"
    script = f"""
        sandfleet run {" ".join(SMALL_FLAGS)} --id-file id --artifact '#*' -e TEXT \
            -c 'printf "$TEXT" | tee "##[error]" /dev/stderr'
        for command in logs show artifacts; do sandfleet $command "$(cat id)"; done
        sandfleet logs "$(cat id)" > exact
        sandfleet wait "$(cat id)" --json | cat > piped.json
    """
    done = run_script(script, env=embedded.env | {"GITHUB_ACTIONS": "true", "TEXT": hostile}, cwd=tmp_path)
    for output in (done.stdout, done.stderr):
        assert (commands_in(output.encode()), output.count("add-mask") >= 2) == ([], True)
    assert "sandfleet: escaped what GitHub would take" in done.stderr
    piped = (tmp_path / "piped.json").read_bytes()
    assert (commands_in(piped), json.loads(piped)["stdout"]) == ([], hostile)
    assert (tmp_path / "exact").read_text() == hostile

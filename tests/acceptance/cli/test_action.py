"""The GitHub Action, with its steps run as the runner would."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.checkouts import repository, write
from tests.support.cluster import Cluster, clean_environment
from tests.support.github import (
    ACTION,
    FORK,
    OURS,
    commands_in,
    event,
    pull_request,
    run_action,
    workflow_run,
)
from tests.support.guides import CHECKOUT, blocks, run_script

SMALL = {"template": "base", "flags": "--memory=128M\r\n\n  --disk=256M\n"}


@pytest.fixture
def project(tmp_path):
    return repository(tmp_path / "project", {"source": "42\n"})


@pytest.fixture
def action(embedded, project, tmp_path):
    def execute(script, env):
        return run_script(script, env=env, cwd=project, check=False)

    def action(inputs, execute=execute, *, on=None, output="id"):
        env = embedded.env | (on or {"GITHUB_RUN_ID": "7"})
        (_, stage, _), outputs = run_action(inputs, env, tmp_path, execute)
        return stage, outputs[output]

    return action


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_actionlint_accepts_the_action_and_its_uses(project):
    shutil.copy(CHECKOUT / "action.yml", project)
    example = (CHECKOUT / "examples/ci/github.yml").read_text()
    # It checks only the head of an action, so the steps go in a workflow that has the same inputs.
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    steps = {
        "action": ACTION["runs"]["steps"],
        "guide": yaml.safe_load(blocks("docs/guides/ci.md", "yaml")[-1]),
    }
    jobs = {name: {"runs-on": "ubuntu-latest", "steps": each} for name, each in steps.items()}
    wrapped = yaml.safe_dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": jobs})
    (workflows := project / ".github/workflows").mkdir(parents=True)
    for name, text in {"example.yml": example, "steps.yml": wrapped}.items():
        (workflows / name).write_text(text.replace("OWNER/sandfleet@COMMIT", "./"))
    done = subprocess.run(["actionlint"], cwd=project, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not any("${{" in step["run"] for step in ACTION["runs"]["steps"])


def test_two_stages_share_a_vm_and_inputs_stay_text(action, project, sdk):
    text = "$(touch ran) `touch ran` \"' * --json \\n"
    stage, first = action(
        {**SMALL, "run": 'echo "$A" > a; cp source built', "env": f"A={text}", "after": "freeze"}
    )
    assert stage.returncode == 0, stage.stderr
    assert sdk.job(first).status().labels == {"github.run": "7"}

    script = "echo ::error::x\nmv built 'a b'\nsh -c 'exit 3'\necho went on"
    stage, second = action({"from": first, "run": script, "artifacts": "a\na b\n"})
    assert (stage.returncode, sdk.job(second).status().stdout) == (3, "::error::x\n")
    assert ("error" in stage.stdout, commands_in(stage.stdout.encode())) == (True, [])
    assert (project / "out/a b").read_text() == "42\n"
    assert (project / "out/a").read_text().startswith(text.removesuffix("\\n"))
    assert not (project / "ran").exists()


def test_artifacts_named_in_flags_are_downloaded_and_a_missing_one_fails_the_step(action, project):
    stage, _ = action(
        {**SMALL, "run": "true", "flags": SMALL["flags"] + "--artifact=source\n--artifact=absent"}
    )
    assert (stage.returncode, "absent is missing" in stage.stderr) == (125, True)
    assert (project / "out/source").read_text() == "42\n"


@pytest.mark.parametrize(
    ("inputs", "says"),
    [
        ({"run": " \n"}, "'run' is empty"),
        ({"run": "true", "pipeline": "a.yaml"}, "not both"),
        ({"run": "true", "supersede": "maybe"}, "true or false"),
        ({"run": "true", "flags": "true"}, "--name=value"),
        ({"run": "true", "timeout": "1m", "flags": "--timeout=2m"}, "--timeout is given 2 times"),
        ({"run": "true", "url": "fleet.test"}, "must start with http"),
    ],
)
def test_wrong_inputs_fail_the_step(action, inputs, says):
    stage, job = action(inputs)
    assert (stage.returncode, says in stage.stderr, job) == (125, True, "")


def test_a_fork_reads_a_cache_but_saves_none_and_supersedes_only_its_own_jobs(action, project, sdk, tmp_path):
    def stage(on, script, **inputs):
        done, _ = action({**SMALL, "run": script, "cache": "deps:/deps", **inputs}, on=on)
        assert done.returncode == 0, done.stderr
        return done

    def waiting_in(group):
        return sdk.submit("true", template="base", group=group, delay="1h")

    stage(event(tmp_path, "pull_request", pull_request(OURS)), "echo good > /deps/lib")
    trusted, own, other = map(
        waiting_in, ["main", "untrusted:acme/app#12:main", "untrusted:acme/app#13:main"]
    )
    forks = event(tmp_path, "pull_request_target", pull_request(FORK))
    done = stage(forks, "cat /deps/lib; echo bad > /deps/lib", group="main", supersede="true")
    assert (done.stdout, "the cache deps is read and not saved" in done.stderr) == ("good\n", True)

    job = {"name": "a", "command": "cp /deps/lib .; echo bad > /deps/lib", "artifacts": "lib"}
    job |= {"volumes": "deps:/deps:cache:save=true", "group": "main", "supersede": True}
    write(project, {"pipeline.yaml": yaml.safe_dump([job])})
    forks = event(tmp_path, "workflow_run", workflow_run(FORK, "pull_request"))
    done, results = action({**SMALL, "pipeline": "pipeline.yaml"}, on=forks, output="results")
    assert (done.returncode, (project / "out/a/lib").read_text()) == (0, "good\n"), done.stderr
    assert json.loads(Path(results).read_text())["state"] == "succeeded"

    assert sdk.volume("deps").version == 1
    assert [job.status().state for job in (trusted, own, other)] == ["queued", "cancelled", "queued"]
    trusted.cancel(), other.cancel()


@pytest.mark.parametrize(
    ("inputs", "says"),
    [
        ({"run": "true", "volumes": "releases:/r"}, "cannot write the volume releases"),
        ({"run": "true", "flags": "--file=job.yaml"}, "cannot write the volume releases"),
        ({"pipeline": "jobs.jsonl"}, "outside the working folder"),
    ],
)
def test_a_fork_gets_no_exclusive_volume_and_none_of_the_runners_files(
    action, project, tmp_path, inputs, says
):
    write(tmp_path, {"token": "the runner's"})
    line = json.dumps({"command": "cat token", "inputs": ["../token"]})
    write(project, {"job.yaml": "volumes: [{name: releases, path: /r}]", "jobs.jsonl": line})
    stage, job = action(inputs, on=event(tmp_path, "pull_request_target", pull_request(FORK)))
    assert (stage.returncode, says in stage.stderr, job) == (125, True, ""), stage.stderr


@pytest.mark.full
def test_it_runs_the_guides_pipeline_and_gives_a_job_the_history(action, project):
    test = "import unittest\nclass It(unittest.TestCase):\n    def test_it(self): pass\n"
    write(project, {"pipeline.yaml": blocks("docs/guides/ci.md", "yaml")[0], "test_it.py": test})
    stage, _ = action({"pipeline": "pipeline.yaml", "group": "guide", "supersede": "true"})
    assert stage.returncode == 0, stage.stderr
    assert "Ran 1 test" in (project / "out/test/report.txt").read_text()
    stage, _ = action({"run": "git rev-list --count HEAD", "git-history": "all"})
    assert stage.stdout == "1\n", stage.stderr


def test_the_runners_sigint_to_the_steps_shell_cancels_the_job(action, project, sdk):
    def interrupt(script, env):
        env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
        with subprocess.Popen(
            ["bash", "-ec", f"{script}\n:"], env=env, cwd=project, stdout=subprocess.PIPE
        ) as step:
            if step.stdout.readline():
                step.send_signal(signal.SIGINT)
        return step

    stage, job = action({**SMALL, "run": "echo started; sleep 120", "checkout": "none"}, interrupt)
    assert (stage.returncode, sdk.job(job).wait(timeout=60).state) == (130, "cancelled")


@pytest.fixture
def on_a_bare_runner(project, tmp_path):
    (folder := tmp_path / "bin").mkdir()
    (folder / "python3").symlink_to(os.path.realpath(sys.executable))

    def execute(script, env):
        return subprocess.run(["bash", "-ec", script], env=env, cwd=project, capture_output=True)

    def check(inputs, env):
        env = env | {"PATH": f"{folder}:{os.defpath}"}
        steps, _ = run_action({**SMALL, "run": "cat source", **inputs}, env, tmp_path, execute)
        assert [step.stdout for step in steps] == [b"", b"42\n", b""], steps

    return check


@pytest.mark.full
def test_it_installs_sandfleet_on_a_runner_that_has_none(embedded, on_a_bare_runner, tmp_path):
    embedded.cli("up", check=True)
    on_a_bare_runner({}, embedded.env)
    assert (tmp_path / "sandfleet/bin/sandfleet").exists()


@pytest.mark.full
def test_with_a_server_it_installs_only_the_client(on_a_bare_runner, tmp_path):
    with Cluster(tmp_path / "fleet") as cluster:
        url = cluster.add_server().url
        cluster.add_worker()
        on_a_bare_runner({"url": url, "token": cluster.token}, clean_environment())
    found = {path.name for path in tmp_path.glob("sandfleet*/lib/*/site-packages/*")}
    assert ("sandfleet_cli" in found, found & {"sandfleet_store", "celery"}) == (True, set())

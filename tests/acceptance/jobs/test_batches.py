"""Batch evaluations in real VMs: the guide, and HumanEval."""

import json
import subprocess
import sys
from collections import Counter

import pytest

from tests.support.embedded import running
from tests.support.guides import CHECKOUT, blocks, run_guide, run_script
from tests.support.processes import wait_until

HUMANEVAL = CHECKOUT.parent / "shared/data/HumanEval.jsonl.gz"
EXAMPLE = [sys.executable, CHECKOUT / "examples/humaneval.py", HUMANEVAL]
needs_humaneval = pytest.mark.skipif(
    not HUMANEVAL.exists(), reason=f"the HumanEval data is not at {HUMANEVAL}"
)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.full
def test_the_guide_runs(embedded, tmp_path):
    done = run_guide("docs/guides/evaluations.md", env=embedded.env, cwd=tmp_path)
    assert "exit code 1" in done.stdout
    graded = [(result["labels"]["task"], result["state"]) for result in lines_of(tmp_path / "results.jsonl")]
    assert graded == [("product", "succeeded")] * 2 + [("sum", "failed")] * 2
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["reused"], summary["pass_at"]) == (4, {"1": 0.5, "2": 0.5})
    assert f"{summary['batch']}  jobs.jsonl-" in done.stdout
    assert len(embedded.json("jobs", "--batch", summary["batch"])) == 4

    [script] = blocks("docs/guides/evaluations.md", "python")
    printed = subprocess.check_output([sys.executable, "-c", script], env=embedded.env, text=True)
    assert printed == "1 succeeded\n2 succeeded\n3 failed\n"


@pytest.mark.full
def test_the_pipeline_in_the_reference_runs(embedded, tmp_path):
    [script] = (code for code in blocks("docs/reference/cli.md", "sh") if "pipeline.yaml" in code)
    done = run_script(script, env=embedded.env, cwd=tmp_path)
    assert done.stdout == "42\n"
    assert "2 succeeded, 1 skipped of 3" in done.stderr


@needs_humaneval
def test_humaneval_passes_reference_solutions_and_fails_wrong_ones(embedded):
    done = subprocess.run([*EXAMPLE, "--every", "82"], env=embedded.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "reference solutions: 2 succeeded of 2" in done.stdout
    assert "wrong solutions: 2 failed of 2" in done.stdout


@pytest.mark.full
@needs_humaneval
@pytest.mark.parametrize(("every", "tasks"), [(28, 6), (1, 164)])
def test_humaneval_killed_halfway_runs_no_task_twice(embedded, sdk, tmp_path, every, tasks):
    jobs, out = tmp_path / "jobs.jsonl", tmp_path / "results.jsonl"
    subprocess.run([*EXAMPLE, "--every", str(every), "--write", jobs], check=True)
    command = ["batch", jobs, "--out", out, "--concurrency", "2", "--label", f"sample={every}"]
    with running(embedded, *command):
        wait_until(lambda: out.exists() and out.read_text().count("\n") >= tasks / 2, "half", timeout=800)
    before = {json.loads(line)["id"] for line in out.read_text().split("\n")[:-1]}

    summary = embedded.json(*command, timeout=800)
    results = lines_of(out)
    assert [result["labels"]["task"] for result in results] == [
        job["labels"]["task"] for job in lines_of(jobs)
    ]
    assert (summary["counts"]["succeeded"], summary["reused"]) == (tasks, len(before))
    assert before <= {result["id"] for result in results}
    runs = Counter()
    for job in sdk.jobs(labels={"sample": str(every)}):
        runs[job.labels["task"]] += job.attempts
    assert Counter(runs.values()) == {1: tasks}
